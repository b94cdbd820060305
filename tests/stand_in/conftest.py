from support import gpu

collect_ignore_glob = ["test_*.py"] if gpu.IS_REAL else []
