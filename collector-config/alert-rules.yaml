# Prometheus rules for `agentidem-otel watch --metrics`.
# A counter of findings appears with its first one, which increase() alone would not see. So the
# first rules also fire for a series that was not there before.
groups:
  - name: agentidem
    rules:
      - alert: AgentWroteTwice
        expr: >-
          sum by (operation, code, cause) (
            increase(agentidem_findings_total{severity="ERROR"}[10m]) > 0
            or
            agentidem_findings_total{severity="ERROR"}
            unless last_over_time(agentidem_findings_total[1d] offset 10m)
          )
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.operation }} has a new {{ $labels.code }}"
          description: "`agentidem-otel report STATE` lists the identities and the fix."
      - alert: AgentMayHaveWrittenTwice
        expr: >-
          sum by (operation, code, cause) (
            increase(agentidem_findings_total{severity="WARNING", code!="incomplete_evidence"}[10m]) > 0
            or
            agentidem_findings_total{severity="WARNING", code!="incomplete_evidence"}
            unless last_over_time(agentidem_findings_total[1d] offset 10m)
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.operation }} has a new {{ $labels.code }}"
      - alert: AgentFindingWasTakenBack
        expr: >-
          sum by (operation, code) (
            increase(agentidem_retractions_total[10m]) > 0
            or
            agentidem_retractions_total
            unless last_over_time(agentidem_retractions_total[1d] offset 10m)
          )
        labels: {severity: info}
        annotations:
          summary: "Later spans overturned a {{ $labels.code }} of {{ $labels.operation }}"
          description: "`agentidem-otel report STATE` lists the findings that still stand."
      - alert: AgentEvidenceIsMissing
        expr: increase(agentidem_evidence_gaps_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Spans were lost or could not be read, so a duplicate may have gone unseen
      - alert: AgentWatchIsDown
        expr: absent(agentidem_lag_seconds)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Nothing is watching for duplicates
      - alert: AgentWatchIsBehind
        expr: agentidem_lag_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: watch cannot keep up, or cannot read its input or save its state
      - alert: AgentAlertsAreStuck
        expr: agentidem_undelivered_alerts > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.receiver }} receiver is not taking alerts"
      # Lengthen this if your agents are idle for longer.
      - alert: AgentSpansHaveStopped
        expr: time() - agentidem_newest_span_timestamp_seconds > 24 * 3600
        for: 15m
        labels: {severity: info}
        annotations:
          summary: No span has reached watch for a day
