name: commission
description: When a deal is won, work out the seller's share.
trigger:
  row: {worksheet: deals, events: [updated], fields: [stage], when: row.stage == "won"}
steps:
  - update_row:
      worksheet: deals
      id: ${{ input.row_id }}
      set: {commission: "${{ round(input.row.amount * 0.05, 2) }}"}
