"""Strict fakes of the external services that Lakegate calls. README.md describes the control API."""
