"""A pytest plugin that runs the tests marked `eight_devices` in a second process.

JAX fixes the number of devices when it starts, and all other tests need just one. So a marked test
is collected and selected as usual, but another pytest runs it and sends back the outcome. That one
starts when it is first needed, and again if it crashes. A marked test's file and fixtures must also
load with one device. With JAX_NUM_CPU_DEVICES=8 the test runs in this process, as `--pdb` needs.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection

import pytest

MARK = "eight_devices"
CONNECTION = "EIGHT_DEVICES_CONNECTION"  # the variable that gives the second process its pipe
TIME_LIMIT = 500 * int(os.environ.get("EFFORT", 1))  # seconds for one test


def pytest_configure(config):
    if CONNECTION in os.environ:
        config.pluginmanager.register(Server(Connection(int(os.environ.pop(CONNECTION)))))
    elif os.environ.get("JAX_NUM_CPU_DEVICES") != "8":
        config.pluginmanager.register(Client())


class Client:
    """Hands each marked test to the second process."""

    def __init__(self):
        self.process = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem):
        if not pyfuncitem.get_closest_marker(MARK):
            return None
        for outcome, text in self.outcomes(pyfuncitem):
            if outcome == "failed":
                pytest.fail(text, pytrace=False)
            if outcome == "skipped":
                pytest.skip(text)
        return True

    def pytest_sessionfinish(self):
        if self.process:
            self.stop()

    def outcomes(self, item):
        """Of the test's setup, call and teardown."""
        if not self.process:
            self.start(item.session)
        try:
            self.connection.send(item.nodeid)
            if not self.connection.poll(TIME_LIMIT):
                raise TimeoutError(f"no answer in {TIME_LIMIT} seconds")
            return self.connection.recv()
        except (EOFError, OSError) as error:
            return [("failed", f"The process with eight devices failed: {error!r}\n{self.stop()}")]

    def start(self, session):
        files = {str(each.path) for each in session.items if each.get_closest_marker(MARK)}
        self.connection, theirs = multiprocessing.Pipe()
        self.output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        env = {name: each for name, each in os.environ.items() if not name.startswith("PYTEST_")}
        env |= {"JAX_NUM_CPU_DEVICES": "8", CONNECTION: str(theirs.fileno())}
        root = session.config.rootpath
        options = ["-q", "-p", "no:cacheprovider", f"--rootdir={root}"]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "pytest", *options, *sorted(files)],
                cwd=root,
                env=env,
                pass_fds=[theirs.fileno()],
                stdout=self.output,
                stderr=subprocess.STDOUT,
            )

    def stop(self):
        """Ends the second process, and returns the last of what it printed."""
        self.connection.close()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.process = None
        with self.output:
            self.output.seek(0)
            return self.output.read()[-10_000:]


class Server:
    """In the second process: runs the tests that it is asked for, until the pipe is closed."""

    def __init__(self, connection):
        self.connection = connection
        self.outcomes = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        items = {each.nodeid: each for each in session.items}
        while True:
            try:
                item = items[self.connection.recv()]
            except EOFError:
                return True
            self.outcomes = []
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            self.connection.send(self.outcomes)

    def pytest_runtest_logreport(self, report):
        self.outcomes.append((report.outcome, report.longreprtext))
