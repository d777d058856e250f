"""Real vLLM servers, run from the engines' own Python environment."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from forking import ForkServer

from harness import network
from harness.build import ROOT
from harness.pool import until

HERE = Path(__file__).resolve().parent
PYTHON = os.environ.get("EXPERTD_ENGINES_PYTHON") or str(ROOT / "build/engines/bin/python")
TIMEOUT = 280
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_DP_MASTER_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
SMALL = "--dtype float32 --max-model-len 256 --api-server-count 1".split()
# Ample for a tiny model. Each rank would fill 512 MiB with zeros.
SMALL_CACHE = "--kv-cache-memory-bytes", 32 << 20
EAGER = *SMALL, *SMALL_CACHE, "--enforce-eager"
VLLM = "-m", "vllm.entrypoints.cli.main"  # What the `vllm` command runs.
LAUNCHER = "-m", "expertd.vllm"
WITH_VLLM = ForkServer(
    *(f"vllm.entrypoints.cli.{name}" for name in ("benchmark.main", "launch", "serve")),
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.v1.worker.cpu_worker",
)
WITH_TRANSFORMERS = ForkServer("torch", "transformers.modeling_utils")


def plug_in(**options):
    return "--enable-expert-parallel", "--additional-config", json.dumps({"expertd": options})


def watching_combines(in_place_bytes: int | None = None) -> dict[str, str]:
    """The variables for `Server.combines()`. On the CPU, they choose the standard format."""
    return {"STANDIN_ALSO": "vllm_combines", "IN_PLACE_BYTES": str(in_place_bytes or "")}


def declare_entry_points(folder, project):
    """Has Python find a project's entry points in `folder`, as if it were installed there."""
    import tomllib

    declared = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    info = folder / f"{declared['name'].replace('-', '_')}-0.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Name: {declared['name']}\nVersion: 0\n")
    lines = []
    for group, points in declared["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))


def environment(folder):
    """That of vLLM's processes, with the checkout's package and the stand-ins."""
    for project in (HERE / "standin", ROOT):
        declare_entry_points(folder, project)
    path = [folder, HERE / "standin", HERE, ROOT / "client" / "python"]
    path += filter(None, [os.environ.get("EXPERTD_ENGINES_PATH")])
    ours = "EXPERTD_SOCKET", "PYTHONDONTWRITEBYTECODE"
    return {
        **{name: value for name, value in os.environ.items() if name not in ours},
        **PRIVATE,
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "STANDIN": "cpu",
        "OMP_NUM_THREADS": "1",  # Tiny operations take minutes if threads must share cores.
    }


def folder_of(model, env):
    """Downloads it if need be, since a server's own loopback reaches no hub."""
    if os.path.isdir(model):
        return model
    download = "import huggingface_hub as hub, sys; print(end=hub.snapshot_download(sys.argv[1]))"
    return subprocess.check_output([PYTHON, "-c", download, model], env=env, text=True)


@contextlib.contextmanager
def own_loopback():
    """A prefix for a command that must not outlive this process, nor share its ports.

    vLLM picks ports long before it binds them, and binds some on every address.
    """
    with contextlib.ExitStack() as stack:
        try:
            host = stack.enter_context(contextlib.closing(network.Host()))
            host.run("ip link set dev lo up")
        except (network.Unavailable, FileNotFoundError):
            host = None
        yield *(host.inside if host else ()), "setpriv", "--pdeathsig", "TERM"


class _UnixConnection(http.client.HTTPConnection):
    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self.host)


class Failed(Exception):
    """A request that the server did not complete. `tokens` had come by then."""

    def __init__(self, cause, tokens):
        super().__init__(cause)
        self.tokens = tokens


class Program:
    """A command and all that it starts. Leaving a `with` block ends them.

    A command of PYTHON may name a fork server, which is used if it suits.
    """

    def __init__(self, *command, env, cwd=None, inside=(), forks=None):
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        if forks and forks.suits(env) and not cwd:
            self.process = forks.fork(command[1:], env, self._log, inside)
            return
        self.process = subprocess.Popen(
            list(map(str, (*inside, *command))),
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def log(self):
        return os.pread(self._log.fileno(), 1 << 26, 0).decode(errors="replace")

    def wait(self):
        return self.process.wait(TIMEOUT)

    def stop(self):
        self.process.terminate()
        return self.wait()

    def __enter__(self):
        return self

    def __exit__(self, kind, *exception):
        if kind is not None:
            print(self.log())
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._log.close()


class Server(Program):
    """`vllm serve` on a Unix socket."""

    def __init__(self, model, *flags, env, inside=(), command=VLLM, cwd=None):
        self._folder = tempfile.TemporaryDirectory(prefix="xpd-")
        self.socket = f"{self._folder.name}/http"
        listen = () if "--headless" in flags else ("--uds", self.socket)
        forks = WITH_VLLM if command in (VLLM, LAUNCHER) else None
        command = PYTHON, *command, "serve", model, *listen, *flags
        super().__init__(*command, env=env, cwd=cwd, inside=inside, forks=forks)

    def _request(self, method, path, body=None):
        connection = _UnixConnection(self.socket, timeout=TIMEOUT)
        headers = {"Content-Type": "application/json", "Host": "localhost"}
        connection.request(method, path, body and json.dumps(body), headers)
        return connection.getresponse()

    def until_ready(self):
        def is_ready():
            assert self.process.poll() is None, "the server has ended"
            with contextlib.suppress(OSError), self._request("GET", "/health") as response:
                return response.status == 200

        until(is_ready, "the server is ready", TIMEOUT)
        return self

    def complete(self, prompt, count, on_token=None):
        """The greedy tokens and their log probabilities, taken as they are streamed."""
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "logprobs": 0, "return_token_ids": True}
        tokens, logprobs = [], []
        try:
            with self._request("POST", "/v1/completions", body) as response:
                for line in response:
                    if line.startswith(b"data: {"):
                        line = line.removeprefix(b"data: ")
                    if not line.startswith(b"{"):
                        continue
                    if "choices" not in (event := json.loads(line)):
                        raise Failed(event, tokens)
                    tokens += event["choices"][0]["token_ids"]
                    logprobs += event["choices"][0]["logprobs"]["token_logprobs"]
                    if on_token:
                        on_token()
        except (OSError, http.client.HTTPException) as error:
            raise Failed(error, tokens) from error
        if len(tokens) != count:
            raise Failed("the stream ended early", tokens)
        return tokens, logprobs

    def check(self, answer, on_token=None):
        tokens, logprobs = self.complete(answer["prompt"], len(answer["tokens"]), on_token)
        assert tokens == answer["tokens"]
        # Splitting changes only the order of float32 sums.
        assert max(abs(a - b) for a, b in zip(logprobs, answer["logprobs"], strict=True)) < 1e-3

    def check_all(self, answers):
        """One at a time, which leaves the other ranks idle, and then all at once."""
        for answer in answers[:2] + answers[-1:]:
            self.check(answer)
        with ThreadPoolExecutor(len(answers)) as threads:
            list(threads.map(self.check, answers))

    def combines(self) -> dict[str, set[int]]:
        """The rows of those so far, by the ways of vllm_combines.py."""
        ways: dict[str, set[int]] = {}
        for rows, how in re.findall(
            r"a combine of (\d+) rows was (copied|lent|reduced)", self.log()
        ):
            ways.setdefault(how, set()).add(int(rows))
        return ways

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._folder.cleanup()


class Load:
    """Checked requests from several threads, until the block ends or each thread has a failure."""

    def __init__(self, server, answers):
        self.tokens, self.failures = [], []
        self._server, self._stopping = server, threading.Event()
        self._threads = ThreadPoolExecutor(len(answers))
        self._jobs = [self._threads.submit(self._repeat, answer) for answer in answers]

    def _repeat(self, answer):
        try:
            while not self._stopping.is_set():
                self._server.check(answer, lambda: self.tokens.append(None))
        except Failed as failure:
            self.failures.append(failure)
            assert failure.tokens == answer["tokens"][: len(failure.tokens)]

    def until_it_flows(self):
        wanted = len(self.tokens) + 3 * len(self._jobs)
        until(lambda: len(self.tokens) >= wanted or self.has_ended(), "tokens flow", TIMEOUT)

    def has_ended(self):
        return all(job.done() for job in self._jobs)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stopping.set()
        with self._threads:
            for job in self._jobs:
                job.result()


class Experts(Program):
    """`python -m expertd.experts`"""

    def __init__(self, model, shard, daemon, *flags, env):
        flags = "--pool", "p", "--shard", shard, "--socket", daemon.socket, *flags
        command = PYTHON, "-m", "expertd.experts", model, *flags
        super().__init__(*command, env=env, forks=WITH_TRANSFORMERS)

    def until_ready(self):
        until(lambda: "ready: " in self.log() or self.process.poll(), "it is ready", TIMEOUT)
        assert self.process.poll() is None, self.log()
        return self


def in_pool(daemon, **options):
    options |= {"pool": "p", "socket": daemon.socket}
    return "--additional-config", json.dumps({"expertd": options})


def check_that_a_killed_rank_gives_no_wrong_token(server, daemon, answers):
    with Load(server, answers) as load:
        load.until_it_flows()
        assert not load.failures
        os.kill(worker_pids(daemon)[-1], signal.SIGKILL)
        until(load.has_ended, "every request has failed", TIMEOUT)
    assert len(load.failures) == len(answers)
    server.wait()


def worker_pids(daemon):
    (group,) = json.loads(daemon.ctl("stats", "--json").stdout)["nodes"][0]["groups"]
    return [rank["pid"] for rank in group["members"]]
