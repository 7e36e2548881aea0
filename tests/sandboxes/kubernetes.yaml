cpus: 0.05  # many pods must fit on a test cluster's one node
