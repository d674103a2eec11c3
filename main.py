"""Runs ctx-tf from a checkout; an installed copy has the `ctx-tf` command."""

from ctx_tf.cli.main import main

if __name__ == "__main__":
    main()
