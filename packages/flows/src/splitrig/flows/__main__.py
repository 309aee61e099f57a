"""``python -m splitrig.flows`` is the ``splitrig`` command."""

from splitrig.flows._cli import main

if __name__ == "__main__":
    main()
