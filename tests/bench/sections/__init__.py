"""Each module measures one subject, and defines `run_section(bench)`."""
