"""The subcommands of `tspec`. Each imports what is slow only when it is run."""
