"""The code that runs on a cluster's hosts, with torch and the standard library alone."""
