"""Real ranks for the tests: launchers, hosts in network namespaces, and pools of workers."""
