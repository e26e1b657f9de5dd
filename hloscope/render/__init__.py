"""Terminal, JSON, Graphviz, matplotlib and HTML output. Computes no memory figures."""
