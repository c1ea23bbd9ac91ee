name: follow-up
description: When a deal gets an invoice, note what to do next.
trigger:
  row: {worksheet: deals, events: [updated], fields: [invoice]}
steps:
  - update_row:
      worksheet: deals
      id: ${{ input.row_id }}
      set: {next: "Collect ${{ input.row.invoice }}"}
