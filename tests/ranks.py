"""Long-lived processes with torchrun's environment. Starting ranks takes far longer than most tests do."""

import contextlib
import multiprocessing.connection
import os
import socket
import subprocess
import sys
import tempfile
import traceback

import cloudpickle
import quick_config  # noqa: F401


def _serve(pipe, rank, size):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", TORCHELASTIC_USE_AGENT_STORE="True")
    while True:
        folder, os.environ["MASTER_PORT"], work = pipe.recv()
        os.chdir(folder)
        try:
            pipe.send_bytes(cloudpickle.dumps((cloudpickle.loads(work)(), None)))
        except Exception as error:
            error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
            pipe.send_bytes(cloudpickle.dumps((None, error)))


class Ranks(contextlib.AbstractContextManager):
    def __init__(self, size, python=sys.executable):
        self._size, self._python, self._processes = size, python, []

    def _start(self):
        import torch.distributed as dist

        listener = socket.create_server(("127.0.0.1", 0))
        self._port = listener.getsockname()[1]
        self._store = dist.TCPStore("127.0.0.1", self._port, is_master=True, master_listen_fd=listener.detach())
        with tempfile.TemporaryDirectory() as folder, multiprocessing.connection.Listener(f"{folder}/pipe") as pipes:
            self._pipes = []
            for rank in range(self._size):
                command = [self._python, "-m", "ranks", pipes.address, str(rank), str(self._size)]
                self._processes.append(subprocess.Popen(command))
                self._pipes.append(pipes.accept())

    def run(self, work):
        """Returns the first rank's result, or raises the first error."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((os.getcwd(), str(self._port), cloudpickle.dumps(work)))
        results = {}
        try:
            while len(results) < self._size:
                ready = multiprocessing.connection.wait([each for each in self._pipes if each not in results], 200)
                results[ready[0]], error = cloudpickle.loads(ready[0].recv_bytes())
                if error:
                    raise error
        except BaseException:
            self.__exit__()
            raise
        return results[self._pipes[0]]

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()
        self._processes = []


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        _serve(multiprocessing.connection.Client(sys.argv[1]), *map(int, sys.argv[2:]))
