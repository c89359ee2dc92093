"""The way of a graph: expand, functionalise, lift to terms, match, choose, rewrite. It knows no family."""
