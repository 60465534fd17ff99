"""Two gloo ranks under torchrun that stay up, and run the functions of a module on request.

Starting them takes seconds, so tests share one launch, and it computes only what those tests ask for.
"""

import json
import socket
import subprocess
import sys
import traceback
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import pytest
import torch

from tests.support import ROOT, torchrun_options

TIMEOUT = 600
# The imports take most of a launch. Forked ranks inherit them from torchrun.
TORCHRUN = "import tests.support, torch.distributed.run; torch.distributed.run.main()"
START = "fork" if sys.platform == "linux" else "spawn"


class RankPair:
    def __init__(self, folder):
        self.folder, self.log = folder, folder / "ranks.log"
        self.channels, self.results, self.resources = [], {}, ExitStack()

    def __call__(self, function, *arguments):
        """What `function(*arguments)` returns on each rank. The arguments have to fit in JSON."""
        request = json.dumps([function.__module__, function.__name__, arguments])
        if request not in self.results:
            try:
                self._run(request)
            except OSError:
                self.close()  # the next request starts new ranks
                errors = "".join(path.read_text() for path in self.folder.glob("error*.txt"))
                pytest.fail(errors or self.log.read_text()[-6000:], pytrace=False)
            self.results[request] = [torch.load(self.folder / f"rank{rank}.pt", weights_only=True) for rank in (0, 1)]
        return self.results[request]

    def _run(self, request):
        if not self.channels:
            self._launch()
        for channel in self.channels:
            channel.sendall(f"{request}\n".encode())
        if not all(channel.recv(1) for channel in self.channels):
            raise ConnectionError

    def _launch(self):
        for path in self.folder.glob("error*.txt"):
            path.unlink()
        with socket.create_server(("127.0.0.1", 0)) as server, self.log.open("w") as log:
            arguments = ["--run-path", __file__, self.folder, str(server.getsockname()[1])]
            command = [sys.executable, "-c", TORCHRUN, *torchrun_options(), f"--start-method={START}", *arguments]
            process = self.resources.enter_context(subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log))
            self.resources.callback(process.terminate)
            server.settimeout(TIMEOUT)
            for _ in range(2):
                self.channels.append(self.resources.enter_context(server.accept()[0]))
                self.channels[-1].settimeout(TIMEOUT)

    def close(self):
        self.resources.close()
        self.channels = []


def serve(folder, port):
    with socket.create_connection(("127.0.0.1", int(port))) as channel:
        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        for request in channel.makefile():
            module, name, arguments = json.loads(request)
            torch.manual_seed(0)
            try:
                torch.save(getattr(import_module(module), name)(*arguments), f"{folder}/rank{rank}.pt")
            except Exception:
                Path(folder, f"error{rank}.txt").write_text(f"On rank {rank}: {traceback.format_exc()}")
                raise  # torchrun then ends the other rank, which may wait for this one
            channel.sendall(b".")


if __name__ == "__main__":
    serve(*sys.argv[1:])
