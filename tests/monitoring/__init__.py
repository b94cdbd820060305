"""Seeing inside a job: its log, its counters, its profile, its timeline and its status."""
