"""Keeps Beam's servers on this machine: FnApiRunner binds every interface, and has no option for it.

Tests and benchmarks put this folder on the PYTHONPATH of the processes that run Beam.
"""

import grpc._server

_bind = grpc._server._Server.add_insecure_port
grpc._server._Server.add_insecure_port = lambda server, address: _bind(server, address.replace("[::]", "localhost"))
