"""Each module here finds one family of operations in a traced graph, and puts our ops in their place."""
