"""`python -m transformer_spec` is `tspec`, for launchers such as `torchrun -m`."""

from transformer_spec.cli import main

if __name__ == "__main__":
    main()
