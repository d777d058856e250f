"""Usage: python fork_server.py DESCRIPTOR MODULE...

Imports the modules, which takes vLLM ten seconds, and then forks for each command that arrives on
the descriptor. The child runs it as `python` would, to the interpreter's normal end.
"""

import ctypes
import importlib
import json
import os
import runpy
import signal
import socket
import sys

LIBC = ctypes.CDLL(None, use_errno=True)
PR_SET_PDEATHSIG = 1


def end_with_parent():
    LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


def enter_namespaces(pid):
    folder = os.getcwd()
    for kind in "user", "net", "mnt":
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if LIBC.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")
    os.chdir(folder)


def fork_and_report(report):
    """Returns in a child. This process stays to report its id, and then its status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    end_with_parent()
    if child := os.fork():
        try:
            os.write(report, b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        finally:
            os._exit(0)
    os.setsid()
    os.write(report, b"%d" % os.getpid())
    os.close(report)


def serve(requests):
    """Returns only in a child, with its request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, *_ = socket.recv_fds(requests, 1 << 16, 2)
        if not request:
            os._exit(0)
        log, report = descriptors
        if not os.fork():
            requests.close()
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.close(log)
            fork_and_report(report)
            return json.loads(request)
        os.close(log)
        os.close(report)


def run(arguments, variables, namespaces_of):
    if namespaces_of:
        enter_namespaces(namespaces_of)
    end_with_parent()
    os.environ.update(variables)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    for module in sys.argv[2:]:
        importlib.import_module(module)
    assert "expertd" not in sys.modules, "each command must load the plug-in for itself"
    sys.stdout.flush()
    run(**serve(socket.socket(fileno=int(sys.argv[1]))))
