"""``python -m splitrig.pdserver._sim engine|router FLAGS``, with the real program's flags."""

import sys


def main(argv: list[str]) -> None:
    match argv:
        case ["engine", *flags]:
            from splitrig.pdserver._sim import engine

            engine.main(flags)
        case ["router", *flags]:
            from splitrig.pdserver._sim import router

            router.main(flags)
        case _:
            print("usage: python -m splitrig.pdserver._sim engine|router FLAGS", file=sys.stderr)
            sys.exit(2)


if __name__ == "__main__":
    main(sys.argv[1:])
