"""``python -m anvil``"""

from anvil.cli.main import main

if __name__ == "__main__":
    main()
