"""What scripts/gpu-check runs. Its own process imports no package, so it can name a missing one."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
