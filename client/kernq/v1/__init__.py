"""Stubs generated from proto/kernq/v1 by `make stubs`."""
