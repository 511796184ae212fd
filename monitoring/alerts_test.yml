# promtool test rules monitoring/alerts_test.yml
rule_files: [alerts.yml]

tests:
  - name: A healthy cluster is quiet through a rolling restart and a short outage
    interval: 1m
    input_series:
      - {series: 'opmesh_build_info{role="coordinator"}', values: 1x10 stale 1x30}
      - {series: 'opmesh_build_info{role="worker", instance="a", version="1"}', values: 1x20 stale}
      - {series: 'opmesh_build_info{role="worker", instance="b", version="2"}', values: _x10 1x30}
      - {series: 'up{instance="a"}', values: 1x20 0x2 stale}
      - {series: 'opmesh_coordinator_members{state="alive"}', values: 1x20 0 1x20}
      - {series: 'opmesh_coordinator_member_losses_total{cause="stopped"}', values: 0+1x40}
      - {series: 'opmesh_recoveries_total{cause="departure"}', values: 0+1x40}
      - {series: 'opmesh_collective_failures_total{code="UNAVAILABLE"}', values: 0+1x40}
      - {series: 'opmesh_rpcs_total{code="UNAUTHENTICATED"}', values: 0x5 1x35}
    promql_expr_test:
      - expr: max_over_time(ALERTS{alertstate="firing"}[40m])
        eval_time: 40m
        exp_samples: []

  - name: Only the namespace whose coordinator is away is named
    interval: 1m
    input_series:
      - {series: 'opmesh_build_info{role="coordinator", namespace="a"}', values: 1x2 stale}
      - {series: 'opmesh_build_info{role="coordinator", namespace="b"}', values: 1x10}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 5m
        exp_samples:
          - labels: 'ALERTS{alertname="OpmeshCoordinatorDown", alertstate="firing", namespace="a", severity="critical"}'
            value: 1

  - name: One loss is reported, and then forgotten
    interval: 1m
    input_series:
      - {series: 'opmesh_coordinator_member_losses_total{cause="disconnected"}', values: 0x2 1x20}
      - {series: 'opmesh_recoveries_total{cause="loss"}', values: 0x2 1x20}
    promql_expr_test:
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: [{labels: '{alertname="OpmeshWorkerLost"}', value: 1}]
      - expr: ALERTS
        eval_time: 20m
        exp_samples: []

  - name: Lasting troubles fire
    interval: 1m
    input_series:
      - {series: 'opmesh_build_info{role="coordinator"}', values: 1x40}
      - {series: 'opmesh_build_info{role="worker", instance="a", torch="1"}', values: 1x40}
      - {series: 'opmesh_build_info{role="worker", instance="b", torch="2"}', values: 1x40}
      - {series: 'opmesh_build_info{role="worker", instance="c", torch="2"}', values: 1x2 stale}
      - {series: 'up{instance="c"}', values: 1x2 0x38}
      - {series: 'up{instance="some-other-program"}', values: 0x40}
      - {series: 'opmesh_coordinator_members{state="alive"}', values: 0x40}
      - {series: 'opmesh_recoveries_total{cause="loss"}', values: 0+1x40}
      - {series: 'opmesh_collective_failures_total{code="DEADLINE_EXCEEDED"}', values: 0x35 1x5}
      - {series: 'opmesh_rpcs_total{code="UNAUTHENTICATED", instance="a"}', values: 0+5x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="OpmeshNoWorkers"}', value: 1}
          - {labels: '{alertname="OpmeshWorkerNotScraped"}', value: 1}
          - {labels: '{alertname="OpmeshFrequentRecoveries"}', value: 1}
          - {labels: '{alertname="OpmeshCollectivesFailing"}', value: 1}
          - {labels: '{alertname="OpmeshTokenRefused"}', value: 1}
          - {labels: '{alertname="OpmeshMixedVersions"}', value: 1}
    alert_rule_test:
      - alertname: OpmeshWorkerNotScraped
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, instance: c}
            exp_annotations:
              summary: The opmesh worker at c does not answer Prometheus.
              description: If `opmesh status` shows it alive, check the way from Prometheus to it.
