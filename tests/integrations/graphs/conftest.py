from tests.worker.conftest import engines, face, new_rig, on_loop, rig  # noqa: F401
