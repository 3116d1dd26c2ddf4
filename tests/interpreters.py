"""A Python that starts at once. Most of a new process's time is importing torch, so a server does that and forks.

`python` is a script that stands in for `sys.executable`. It hands `-m trainkit...` and `-m ranks` to the server with
its own files, folder, environment and limits, passes signals on, and ends as the forked process does. A test that looks
at the processes themselves, or at what they import, takes the `new_interpreters` fixture.
"""

import contextlib
import marshal
import os
import resource
import signal
import socket
import sys
import threading

_PRELOADED = "torch", "torch._dynamo", "torch.distributed", "numpy", "hydra", "h5py", "pyarrow", "numba"
_PASSED_ON = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
_LIMITS = resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_FSIZE, resource.RLIMIT_DATA, resource.RLIMIT_NOFILE


@contextlib.contextmanager
def served():
    """Yields the path of the stand-in. Its server lives as long as the block."""
    import subprocess
    import tempfile

    with tempfile.TemporaryDirectory(prefix="trainkit-python-") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        with open(f"{folder}/python", "w") as script:
            script.write(f"#!{sys.executable} -IS\nimport sys\nsys.path.append({os.path.dirname(__file__)!r})\n")
            script.write(f"import interpreters\ninterpreters.stand_in({folder!r})\n")
        os.chmod(script.name, 0o755)
        command = [sys.executable, "-P", __file__, str(listener.fileno()), script.name]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], start_new_session=True):
            yield script.name


def stand_in(folder):
    words = [word for index, word in enumerate(sys.argv[1:]) if index or word != "-P"]
    if words[0] != "-m" or not words[1].startswith(("trainkit", "ranks")):
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"{folder}/socket")
    socket.send_fds(connection, [b"."], [0, 1, 2])
    ignored = [int(each) for each in _PASSED_ON if signal.getsignal(each) == signal.SIG_IGN]
    limits = {kind: resource.getrlimit(kind) for kind in _LIMITS}
    connection.sendall(marshal.dumps((words, os.getcwd(), dict(os.environ), limits, ignored)))
    answers = connection.makefile("rb")
    worker = marshal.load(answers)
    for number in _PASSED_ON:
        signal.signal(number, lambda number, _: os.kill(worker, number))
    status = marshal.load(answers)
    if status < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _serve(listener):
    """Returns only in a forked worker, with its request."""
    import gc
    import importlib
    import select

    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            files = socket.recv_fds(connection, 1, 3)[1]
            with connection.makefile("rb") as requests:
                request = marshal.load(requests)
            if worker := os.fork():
                _attend(worker, connection, files)
            return files, *request
    os._exit(0)


def _attend(worker, connection, files):
    """Tell the stand-in how its worker ends, and kill the worker if the stand-in is killed."""

    def kill_with_stand_in():
        with contextlib.suppress(OSError):
            connection.recv(1)
            os.killpg(worker, signal.SIGKILL)

    for file in files:
        os.close(file)
    threading.Thread(target=kill_with_stand_in).start()
    with contextlib.suppress(OSError):
        connection.sendall(marshal.dumps(worker))
        connection.sendall(marshal.dumps(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])))
    os._exit(0)


def _work(files, words, folder, environment, limits, ignored):
    import runpy

    import numpy

    os.setsid()
    for number, file in enumerate(files):
        os.dup2(file, number)
        os.close(file)
    os.chdir(folder)
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ.clear()
    os.environ.update(environment)
    own = [each for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each]
    sys.path[:] = [folder, *own, *(each for each in sys.path if each not in inherited)]
    for kind, limit in limits.items():
        resource.setrlimit(kind, limit)
    for number in _PASSED_ON:
        usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        signal.signal(number, signal.SIG_IGN if number in ignored else usual)
    numpy.random.seed()
    sys.argv = words[1:]
    runpy.run_module(words[1], run_name="__main__", alter_sys=True)


def _exit_quickly(work):
    """End as the interpreter would, but for taking torch's modules apart, which takes longer than most commands."""
    import atexit

    status = 0
    try:
        work()
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        status = 1
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status if isinstance(status, int) else 1)


if __name__ == "__main__":
    sys.executable = sys.argv[2]
    request = _serve(socket.socket(fileno=int(sys.argv[1])))
    _exit_quickly(lambda: _work(*request))
