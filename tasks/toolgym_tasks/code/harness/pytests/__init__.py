"""The part of the harness that needs pytest. Only the workers that grade pytest files load it."""
