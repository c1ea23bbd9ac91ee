flows:
  # Flows may use this collection, and each sees only the rows of its own tenant.
  worksheets:
    deals: {workspace_field: tenant}
  # Loopback is refused unless it is listed. Do not list it where tenants are strangers.
  allow_networks: [127.0.0.1/32]
