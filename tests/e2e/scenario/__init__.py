"""Black-box tests that share one deployment.

A test declares its pipeline with `@declare_pipeline` and takes the `case` fixture. The pipelines of all selected
tests are deployed together, once; each has its own table, S3 prefix, secrets and fake tenant.
"""

from .case import Case
from .declaration import declare_pipeline

__all__ = ["Case", "declare_pipeline"]
