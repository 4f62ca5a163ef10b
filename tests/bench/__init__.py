"""Benchmarks a release package against its peers. Start it with `./dev bench`."""
