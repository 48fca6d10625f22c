"""``web_search`` and ``web_fetch``.

Each call runs in a child process, since a name lookup, a search and the parsing of a page all block and
cannot be interrupted. Only ``tools`` runs in Anvil's own process.
"""
