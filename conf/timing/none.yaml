concurrency: []
