"""Builds the manual with Sphinx."""

from docutils import nodes
from sphinx.addnodes import pending_xref

project = "Anvil"
nitpicky = True


def check_links(app, tree):
    """Turn each link to a file, which a Git host can follow, into a reference that Sphinx checks."""
    for link in list(tree.findall(nodes.reference)):
        if (target := link.get("refuri", "")) and "://" not in target:
            page = target.partition("#")[0].removesuffix(".rst")
            options = {"refdomain": "std", "reftype": "doc", "refexplicit": True, "refdoc": app.env.docname}
            link.replace_self(
                pending_xref("", nodes.inline("", "", *link.children), reftarget=page, **options)
            )


def setup(app):
    app.connect("doctree-read", check_links)
