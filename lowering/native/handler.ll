; The one FFI handler that runs every kernel. The offsets are those of XLA's stable C interface,
; xla/ffi/api/c_api.h, on a 64-bit machine. Each of its argument blocks starts with its own size.

%Kernel = type { ptr, i64, i64, i64, i64, i64 } ; task, pins, tasks, workers, scratch size, head size
%Control = type { i64, i64, i64, ptr, ptr, ptr } ; next task, next worker, running, kernel, api, future

@state_type = global i64 0
@missing = private constant [64 x i8] c"tracer: this process has not compiled the program's native code\00"

define internal ptr @field(ptr %base, i64 %offset) {
  %at = getelementptr i8, ptr %base, i64 %offset
  %value = load ptr, ptr %at
  ret ptr %value
}

; Calls the function at %offset of the API with up to four words, which it may change.
define internal ptr @ask(ptr %api, i64 %offset, ptr %block, i64 %words, ptr %a, ptr %b, ptr %c, ptr %d) {
  %bytes = mul i64 %words, 8
  %size = add i64 %bytes, 16
  %s0 = insertvalue { i64, ptr, ptr, ptr, ptr, ptr } zeroinitializer, i64 %size, 0
  %s1 = insertvalue { i64, ptr, ptr, ptr, ptr, ptr } %s0, ptr %a, 2
  %s2 = insertvalue { i64, ptr, ptr, ptr, ptr, ptr } %s1, ptr %b, 3
  %s3 = insertvalue { i64, ptr, ptr, ptr, ptr, ptr } %s2, ptr %c, 4
  %s4 = insertvalue { i64, ptr, ptr, ptr, ptr, ptr } %s3, ptr %d, 5
  store { i64, ptr, ptr, ptr, ptr, ptr } %s4, ptr %block
  %function = call ptr @field(ptr %api, i64 %offset)
  %error = call ptr %function(ptr %block)
  ret ptr %error
}

; XLA asks each handler which version of the interface it was written for.
define internal i1 @answered(ptr %frame) {
  %extension = call ptr @field(ptr %frame, i64 8)
  %is_plain = icmp eq ptr %extension, null
  br i1 %is_plain, label %no, label %check
check:
  %kind_at = getelementptr i8, ptr %extension, i64 8
  %kind = load i32, ptr %kind_at
  %is_question = icmp eq i32 %kind, 1
  br i1 %is_question, label %answer, label %no
answer:
  %metadata = call ptr @field(ptr %extension, i64 24)
  %version = getelementptr i8, ptr %metadata, i64 8
  store { i64, ptr, i32, i32, i32 } { i64 24, ptr null, i32 0, i32 3, i32 0 }, ptr %version
  %type = load i64, ptr @state_type
  %type_at = getelementptr i8, ptr %metadata, i64 40
  store i64 %type, ptr %type_at
  ret i1 true
no:
  ret i1 false
}

@find_and_pin = global ptr null

; Runs when an executable is made. The executable holds its kernel until it calls @unpin.
define ptr @instantiate(ptr %frame) {
  %block = alloca [6 x ptr]
  %was_asked = call i1 @answered(ptr %frame)
  br i1 %was_asked, label %done, label %pin
pin:
  %attributes = call ptr @field(ptr %frame, i64 160)
  %key = load ptr, ptr %attributes
  %text = load ptr, ptr %key
  %length = call ptr @field(ptr %key, i64 8)
  %find = load ptr, ptr @find_and_pin
  %kernel = call ptr %find(ptr %text, ptr %length)
  %api = call ptr @field(ptr %frame, i64 16)
  %context = call ptr @field(ptr %frame, i64 24)
  %error = call ptr @ask(ptr %api, i64 104, ptr %block, i64 4, ptr %context, ptr null, ptr @state_type, ptr %kernel)
  ret ptr %error
done:
  ret ptr null
}

define void @pin(ptr %kernel) {
  %pins = getelementptr %Kernel, ptr %kernel, i32 0, i32 1
  %before = atomicrmw add ptr %pins, i64 1 acq_rel
  ret void
}

define void @unpin(ptr %kernel) {
  %pins = getelementptr %Kernel, ptr %kernel, i32 0, i32 1
  %before = atomicrmw sub ptr %pins, i64 1 acq_rel
  ret void
}

; Copies the addresses of a list of XLA's buffers to %table, and gives the place after them.
define internal ptr @list(ptr %buffers, ptr %table) {
start:
  %count_at = getelementptr i8, ptr %buffers, i64 16
  %count = load i64, ptr %count_at
  %items = call ptr @field(ptr %buffers, i64 32)
  br label %test
test:
  %i = phi i64 [ 0, %start ], [ %next, %copy ]
  %to = getelementptr ptr, ptr %table, i64 %i
  %is_left = icmp slt i64 %i, %count
  br i1 %is_left, label %copy, label %done
copy:
  %from = getelementptr ptr, ptr %items, i64 %i
  %buffer = load ptr, ptr %from
  %data_at = getelementptr i8, ptr %buffer, i64 24
  %data = load ptr, ptr %data_at
  store ptr %data, ptr %to
  %next = add i64 %i, 1
  br label %test
done:
  ret ptr %to
}

; Takes tasks until none is left. The last worker to stop tells XLA, if XLA is waiting.
define internal void @work(ptr %control) {
  %block = alloca [6 x ptr]
  %kernel = call ptr @field(ptr %control, i64 24)
  %about = load %Kernel, ptr %kernel
  %task = extractvalue %Kernel %about, 0
  %tasks = extractvalue %Kernel %about, 2
  %scratch_size = extractvalue %Kernel %about, 4
  %head_size = extractvalue %Kernel %about, 5
  %next_worker = getelementptr %Control, ptr %control, i32 0, i32 1
  %worker = atomicrmw add ptr %next_worker, i64 1 monotonic
  %before = mul i64 %worker, %scratch_size
  %offset = add i64 %before, %head_size
  %scratch = getelementptr i8, ptr %control, i64 %offset
  %table = getelementptr i8, ptr %control, i64 64
  br label %take
take:
  %number = atomicrmw add ptr %control, i64 1 monotonic
  %is_left = icmp slt i64 %number, %tasks
  br i1 %is_left, label %run, label %stop
run:
  call void %task(ptr %table, ptr %scratch, i64 %number)
  br label %take
stop:
  %api = call ptr @field(ptr %control, i64 32)
  %future = call ptr @field(ptr %control, i64 40)
  %running_at = getelementptr %Control, ptr %control, i32 0, i32 2
  %running = atomicrmw sub ptr %running_at, i64 1 acq_rel
  %is_last = icmp eq i64 %running, 1
  %is_awaited = icmp ne ptr %future, null
  %must_tell = and i1 %is_last, %is_awaited
  br i1 %must_tell, label %tell, label %done
tell:
  %error = call ptr @ask(ptr %api, i64 160, ptr %block, i64 1, ptr %future, ptr null, ptr null, ptr null)
  br label %done
done:
  ret void
}

; How many workers to use: one if there is one task or no pool of threads.
define internal i64 @workers(ptr %api, ptr %context, i64 %wanted) {
  %block = alloca [6 x ptr]
  %threads_at = alloca i64
  %is_alone = icmp eq i64 %wanted, 1
  br i1 %is_alone, label %alone, label %count
count:
  %error = call ptr @ask(ptr %api, i64 144, ptr %block, i64 2, ptr %context, ptr %threads_at, ptr null, ptr null)
  %has_pool = icmp eq ptr %error, null
  br i1 %has_pool, label %pooled, label %forget
forget:
  %nothing = call ptr @ask(ptr %api, i64 64, ptr %block, i64 1, ptr %error, ptr null, ptr null, ptr null)
  br label %alone
pooled:
  %threads = load i64, ptr %threads_at
  %fewer = call i64 @llvm.smin.i64(i64 %threads, i64 %wanted)
  %workers = call i64 @llvm.smax.i64(i64 %fewer, i64 1)
  ret i64 %workers
alone:
  ret i64 1
}

; The last result is scratch memory: a %Control, the table of buffers, and a part for each worker.
define ptr @execute(ptr %frame) {
  %block = alloca [6 x ptr]
  %was_asked = call i1 @answered(ptr %frame)
  br i1 %was_asked, label %done, label %find
find:
  %api = call ptr @field(ptr %frame, i64 16)
  %context = call ptr @field(ptr %frame, i64 24)
  %error = call ptr @ask(ptr %api, i64 112, ptr %block, i64 4, ptr %context, ptr null, ptr @state_type, ptr null)
  %has_failed = icmp ne ptr %error, null
  br i1 %has_failed, label %failed, label %check
failed:
  ret ptr %error
check:
  %kernel = call ptr @field(ptr %block, i64 40)
  %task = load ptr, ptr %kernel
  %is_missing = icmp eq ptr %task, null
  br i1 %is_missing, label %refuse, label %prepare
refuse:
  %refusal = call ptr @ask(ptr %api, i64 48, ptr %block, i64 2, ptr @missing, ptr inttoptr (i64 9 to ptr), ptr null, ptr null)
  ret ptr %refusal
prepare:
  %count_at = getelementptr i8, ptr %frame, i64 96
  %count = load i64, ptr %count_at
  %results = call ptr @field(ptr %frame, i64 112)
  %end = getelementptr ptr, ptr %results, i64 %count
  %last = call ptr @field(ptr %end, i64 -8)
  %control = call ptr @field(ptr %last, i64 24)
  %table = getelementptr i8, ptr %control, i64 64
  %argument_list = getelementptr i8, ptr %frame, i64 40
  %result_list = getelementptr i8, ptr %frame, i64 80
  %middle = call ptr @list(ptr %argument_list, ptr %table)
  %unused = call ptr @list(ptr %result_list, ptr %middle)
  %wanted_at = getelementptr %Kernel, ptr %kernel, i32 0, i32 3
  %wanted = load i64, ptr %wanted_at
  %workers = call i64 @workers(ptr %api, ptr %context, i64 %wanted)
  %c0 = insertvalue %Control zeroinitializer, i64 %workers, 2
  %c1 = insertvalue %Control %c0, ptr %kernel, 3
  %c2 = insertvalue %Control %c1, ptr %api, 4
  store %Control %c2, ptr %control
  %is_alone = icmp eq i64 %workers, 1
  br i1 %is_alone, label %join, label %promise
promise:
  ; Waiting here for the others could hold up the very threads that they need.
  %never = call ptr @ask(ptr %api, i64 152, ptr %block, i64 1, ptr null, ptr null, ptr null, ptr null)
  %future = call ptr @field(ptr %block, i64 16)
  %ours = getelementptr %Control, ptr %control, i32 0, i32 5
  store ptr %future, ptr %ours
  %theirs = getelementptr i8, ptr %frame, i64 168
  store ptr %future, ptr %theirs
  br label %schedule
schedule:
  %started = phi i64 [ 1, %promise ], [ %more, %schedule ]
  %pooled = call ptr @ask(ptr %api, i64 136, ptr %block, i64 3, ptr %context, ptr @work, ptr %control, ptr null)
  %more = add i64 %started, 1
  %is_short = icmp slt i64 %more, %workers
  br i1 %is_short, label %schedule, label %join
join:
  call void @work(ptr %control)
  br label %done
done:
  ret ptr null
}

declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
