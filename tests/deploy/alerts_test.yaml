# For `promtool test rules`. In each test the instance "bad" must fire the alert, and no other.
rule_files: [../../deploy/helm/attnprep/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="attnprep",instance="bad"}', values: 1 1 0x10}
      - {series: 'up{job="attnprep",instance="blip"}', values: 1x4 0 0 1}
      - {series: 'up{job="other",instance="other"}', values: 0x10}
    promql_expr_test:
      - expr: ALERTS{alertname="AttnprepDown",alertstate="firing"}
        eval_time: 6m
        exp_samples:
          - labels: ALERTS{alertname="AttnprepDown",alertstate="firing",instance="bad",job="attnprep",severity="critical"}
            value: 1
  - interval: 1m
    input_series:
      - {series: 'attnprep_ready{instance="bad"}', values: 0x10}
      - {series: 'attnprep_ready{instance="starting"}', values: 0x3 1x7}
    promql_expr_test:
      - expr: ALERTS{alertname="AttnprepNotReady",alertstate="firing"}
        eval_time: 7m
        exp_samples:
          - labels: ALERTS{alertname="AttnprepNotReady",alertstate="firing",instance="bad",severity="critical"}
            value: 1
  - interval: 1m
    input_series:
      - {series: 'attnprep_start_time_seconds{instance="bad"}', values: 100x4 400x4}
      - {series: 'attnprep_start_time_seconds{instance="good"}', values: 100x9}
    promql_expr_test:
      - expr: ALERTS{alertname="AttnprepRestarted",alertstate="firing"}
        eval_time: 7m
        exp_samples:
          - labels: ALERTS{alertname="AttnprepRestarted",alertstate="firing",instance="bad",severity="warning"}
            value: 1
  - interval: 1m
    input_series:
      - {series: 'attnprep_rpcs_total{instance="bad",method="Run",code="OK"}', values: 0+980x20}
      - {series: 'attnprep_rpcs_total{instance="bad",method="Append",code="ABORTED"}', values: 0+20x20}
      - {series: 'attnprep_rpc_failures_total{instance="bad",code="ABORTED"}', values: 0+20x20}
      - {series: 'attnprep_rpcs_total{instance="good",method="Append",code="RESOURCE_EXHAUSTED"}', values: 0+50x20}
      - {series: 'attnprep_rpc_failures_total{instance="good",code="RESOURCE_EXHAUSTED"}', values: 0+50x20}
      - {series: 'attnprep_rpcs_total{instance="good",method="Run",code="OK"}', values: 0+995x20}
      - {series: 'attnprep_rpcs_total{instance="good",method="Run",code="INVALID_ARGUMENT"}', values: 0+5x20}
      - {series: 'attnprep_rpc_failures_total{instance="good",code="INVALID_ARGUMENT"}', values: 0+5x20}
      - {series: 'attnprep_rpcs_total{instance="good",method="GetSequence",code="NOT_FOUND"}', values: 0+500x20}
      - {series: 'attnprep_rpc_failures_total{instance="good",code="NOT_FOUND"}', values: 0+500x20}
    promql_expr_test:
      - expr: ALERTS{alertname="AttnprepCallsFailing",alertstate="firing"}
        eval_time: 15m
        exp_samples:
          - labels: ALERTS{alertname="AttnprepCallsFailing",alertstate="firing",instance="bad",severity="warning"}
            value: 1
  - interval: 1m
    input_series:
      - {series: 'attnprep_faults_total{instance="bad",kind="page"}', values: 0x7 1 1}
      - {series: 'attnprep_faults_total{instance="long-ago",kind="page"}', values: 0 9x9}
      - {series: 'attnprep_faults_total{instance="nan",kind="non_finite"}', values: 0+1x9}
    promql_expr_test:
      - expr: ALERTS{alertname="AttnprepIndicesDropped",alertstate="firing"}
        eval_time: 9m
        exp_samples:
          - labels: ALERTS{alertname="AttnprepIndicesDropped",alertstate="firing",instance="bad",severity="critical"}
            value: 1
  - interval: 1m
    input_series:
      - {series: 'attnprep_faults_total{instance="bad",kind="non_finite"}', values: 0x7 1 1}
      - {series: 'attnprep_faults_total{instance="index",kind="index"}', values: 0+1x9}
    promql_expr_test:
      - expr: ALERTS{alertname="AttnprepNonFiniteValues",alertstate="firing"}
        eval_time: 9m
        exp_samples:
          - labels: ALERTS{alertname="AttnprepNonFiniteValues",alertstate="firing",instance="bad",kind="non_finite",severity="warning"}
            value: 1
  - interval: 1m
    input_series:
      - {series: 'attnprep_stalls_total{instance="bad"}', values: 0x7 1 1}
      - {series: 'attnprep_plan_failures_total{instance="bad"}', values: 0x7 1 1}
      - {series: 'attnprep_sequence_steps_total{instance="good",outcome="committed"}', values: 0+100x9}
    promql_expr_test:
      - expr: ALERTS{alertname="AttnprepStepsFailing",alertstate="firing"}
        eval_time: 9m
        exp_samples:
          - labels: ALERTS{alertname="AttnprepStepsFailing",alertstate="firing",instance="bad",severity="warning"}
            value: 1
  - interval: 1m
    input_series:
      - {series: 'attnprep_stalls_total{instance="bad"}', values: 0x9}
      - {series: 'attnprep_sequence_steps_total{instance="bad",outcome="failed"}', values: 0x7 1 1}
    promql_expr_test:
      - expr: ALERTS{alertname="AttnprepStepsFailing",alertstate="firing"}
        eval_time: 9m
        exp_samples:
          - labels: ALERTS{alertname="AttnprepStepsFailing",alertstate="firing",instance="bad",severity="warning"}
            value: 1
  - interval: 1m
    input_series:
      - {series: 'attnprep_pool_used_pages{instance="bad",pool="window"}', values: 96x20}
      - {series: 'attnprep_pool_pages{instance="bad",pool="window"}', values: 100x20}
      - {series: 'attnprep_pool_used_pages{instance="bad",pool="context"}', values: 94x20}
      - {series: 'attnprep_pool_pages{instance="bad",pool="context"}', values: 100x20}
      - {series: 'attnprep_pool_used_pages{instance="bad",pool="state4"}', values: 0x20}
      - {series: 'attnprep_pool_pages{instance="bad",pool="state4"}', values: 0x20}
    promql_expr_test:
      - expr: ALERTS{alertname="AttnprepPoolNearlyFull",alertstate="firing"}
        eval_time: 16m
        exp_samples:
          - labels: ALERTS{alertname="AttnprepPoolNearlyFull",alertstate="firing",instance="bad",pool="window",severity="warning"}
            value: 1
  - interval: 1m
    input_series:
      - {series: 'attnprep_workspace_used_bytes{instance="bad"}', values: 91x9}
      - {series: 'attnprep_workspace_capacity_bytes{instance="bad"}', values: 100x9}
      - {series: 'attnprep_workspace_used_bytes{instance="burst"}', values: 0x3 99x5}
      - {series: 'attnprep_workspace_capacity_bytes{instance="burst"}', values: 100x9}
    promql_expr_test:
      - expr: ALERTS{alertname="AttnprepWorkspaceNearlyFull",alertstate="firing"}
        eval_time: 6m
        exp_samples:
          - labels: ALERTS{alertname="AttnprepWorkspaceNearlyFull",alertstate="firing",instance="bad",severity="warning"}
            value: 1
  - interval: 1m
    input_series:
      - {series: 'up{job="attnprep",instance="old",pod="bad"}', values: 1x4 stale}
      - {series: 'up{job="attnprep",instance="new",pod="bad"}', values: _x15 1x5}
      - {series: 'up{job="attnprep",instance="good",pod="good"}', values: 1x20}
      - {series: 'attnprep_start_time_seconds{instance="old",pod="bad"}', values: 100x4 stale}
      - {series: 'attnprep_start_time_seconds{instance="new",pod="bad"}', values: _x15 900x5}
      - {series: 'attnprep_start_time_seconds{instance="good",pod="good"}', values: 100x20}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
        exp_samples:
          - labels: ALERTS{alertname="AttnprepGone",alertstate="firing",pod="bad",severity="warning"}
            value: 1
      - expr: ALERTS{alertstate="firing"}
        eval_time: 18m
        exp_samples:
          - labels: ALERTS{alertname="AttnprepRestarted",alertstate="firing",pod="bad",severity="warning"}
            value: 1
  - interval: 1m
    input_series:
      - {series: 'attnprep_snapshots_skipped{instance="bad"}', values: 0x3}
      - {series: 'attnprep_snapshot_skipped_sequences{instance="bad"}', values: 2x3}
      - {series: 'attnprep_snapshots_skipped{instance="good"}', values: 0x3}
      - {series: 'attnprep_snapshot_skipped_sequences{instance="good"}', values: 0x3}
    promql_expr_test:
      - expr: ALERTS{alertname="AttnprepSnapshotNotLoaded",alertstate="firing"}
        eval_time: 2m
        exp_samples:
          - labels: ALERTS{alertname="AttnprepSnapshotNotLoaded",alertstate="firing",instance="bad",severity="warning"}
            value: 1
  - interval: 1m
    input_series:
      - {series: 'attnprep_uncommitted_steps{instance="bad"}', values: 1x10}
      - {series: 'attnprep_sequence_steps_total{instance="bad",outcome="committed"}', values: 0 50 100x8}
      - {series: 'attnprep_uncommitted_steps{instance="busy"}', values: 1x10}
      - {series: 'attnprep_sequence_steps_total{instance="busy",outcome="committed"}', values: 0+50x10}
      - {series: 'attnprep_uncommitted_steps{instance="idle"}', values: 0x10}
    promql_expr_test:
      - expr: ALERTS{alertname="AttnprepStepStuck",alertstate="firing"}
        eval_time: 9m
        exp_samples:
          - labels: ALERTS{alertname="AttnprepStepStuck",alertstate="firing",instance="bad",severity="critical"}
            value: 1
  - interval: 1m
    input_series:
      - {series: 'attnprep_keeper_lost{instance="bad"}', values: 1x5}
      - {series: 'attnprep_keeper_lost{instance="restarting"}', values: 0x3 1 1}
      - {series: 'attnprep_refused_caches{instance="bad"}', values: 1x5}
      - {series: 'attnprep_refused_caches{instance="good"}', values: 0x5}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 5m
        exp_samples:
          - labels: ALERTS{alertname="AttnprepKeeperLost",alertstate="firing",instance="bad",severity="warning"}
            value: 1
          - labels: ALERTS{alertname="AttnprepCacheRefused",alertstate="firing",instance="bad",severity="warning"}
            value: 1
