"""`./dev demo`: the pipelines of examples/, deployed and run on the local stack."""
