name: invoice
description: When a deal is won, ask a manager, get an invoice, and note its number.
trigger:
  # Any edit of a won deal matches, to show that a flow's own writes start nothing.
  # A real one would add `fields: [stage]`.
  row: {worksheet: deals, events: [updated], when: row.stage == "won"}
steps:
  - id: review
    form:
      title: Invoice ${{ input.row_id }} for ${{ input.row.amount }}?
      fields: {approved: {type: boolean}}
      assignee: amy
      timeout: 3d
  - if: "!steps.review.approved"
    stop: {result: declined}
  - id: bill
    http:
      method: POST
      url: http://127.0.0.1:8098/invoices
      headers: {Authorization: "Bearer ${{ secrets.billing }}"}
      json: {deal: "${{ input.row_id }}", gross: "${{ round(input.row.amount * 1.19, 2) }}"}
  - update_row:
      worksheet: deals
      id: ${{ input.row_id }}
      set: {invoice: "${{ steps.bill.json.number }}"}
result: ${{ steps.bill.json.number }}
