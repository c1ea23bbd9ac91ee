"""Starting, watching and operating runs from outside a worker."""
