"""Reading what XLA would launch on a GPU."""

from lowering.cuda.deviceless import count_launches

MODULE = """HloModule step

%fused (a: f32[8]) -> f32[8] {
  %a = f32[8]{0} parameter(0)
  ROOT %b = f32[8]{0} tanh(%a)
}

%branch (a: f32[8]) -> f32[8] {
  %a = f32[8]{0} parameter(0)
  ROOT %b = f32[8]{0} fusion(%a), kind=kLoop, calls=%fused
}

%body (state: (s32[], f32[8])) -> (s32[], f32[8]) {
  %state = (s32[], f32[8]{0}) parameter(0)
  %i = s32[] get-tuple-element(%state), index=0
  %start = (f32[8]{0}, f32[8]{0}) all-reduce-start(%x), to_apply=%fused
  %done = f32[8]{0} all-reduce-done(%start)
  %chosen = f32[8]{0} conditional(%i, %done, %done), branch_computations={%branch, %branch}
  ROOT %next = (s32[], f32[8]{0}) tuple(%i, %chosen)
}

ENTRY %main (x: f32[8]) -> f32[8] {
  %x = f32[8]{0} parameter(0)
  %copy = f32[8]{0} copy(%x), metadata={op_name="jit(step)/while(x)"}
  %counted = (s32[], f32[8]{0}) while(%t), body=%body, config={"known_trip_count":{"n":"10"}}
  ROOT %open = (s32[], /*index=1*/f32[8]{0}) while(%counted), condition=%test, body=%body
}
"""


def test_a_loop_counts_once_a_trip_and_a_condition_makes_the_host_wait():
    assert count_launches(MODULE) == (1 + 11 * 3, 11 + 1)
