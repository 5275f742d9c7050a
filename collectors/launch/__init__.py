"""Starting workers on a cluster's hosts, and supervising them."""
