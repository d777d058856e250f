# For promtool test rules.
rule_files: [../../deploy/chart/monitoring/alerts.yaml]
tests:
  - name: One rank is late, unlike two that take turns
    interval: 1m
    input_series:
      - series: expertd_local_ranks{job="expertd", instance="a", group="moe", group_job="late"}
        values: 1x30
      - series: expertd_local_ranks{job="expertd", instance="b", group="moe", group_job="late"}
        values: 1x30
      - series: expertd_waited_for_seconds_total{job="expertd", instance="a", group="moe", group_job="late", rank="1", part="peer"}
        values: 0+60x30
      - series: expertd_waited_for_seconds_total{job="expertd", instance="b", group="moe", group_job="late", rank="0", part="peer"}
        values: 0+3x30
      - series: expertd_waited_for_seconds_total{job="expertd", instance="b", group="moe", group_job="late", rank="0", part="network"}
        values: 0+50x30
      - series: expertd_local_ranks{job="expertd", instance="a", group="moe", group_job="even"}
        values: 2x30
      - series: expertd_waited_for_seconds_total{job="expertd", instance="a", group="moe", group_job="even", rank="0", part="peer"}
        values: 0+30x30
      - series: expertd_waited_for_seconds_total{job="expertd", instance="a", group="moe", group_job="even", rank="1", part="peer"}
        values: 0+40x30
    alert_rule_test:
      - {alertname: ExpertdLateRank, eval_time: 8m}
      - alertname: ExpertdLateRank
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: expertd, group: moe, group_job: late, rank: "1"}
            exp_annotations:
              summary: Group moe of job late spends 50% of its time waiting for rank 1.

  - name: A shard has no server
    interval: 1m
    input_series:
      - series: expertd_pool_unserved_seconds{job="expertd", instance="a", pool="p", shard="1"}
        values: 10 70 130 0
    alert_rule_test:
      - {alertname: ExpertdShardUnserved, eval_time: 0m}
      - alertname: ExpertdShardUnserved
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: expertd, pool: p, shard: "1"}
            exp_annotations:
              summary: Requests have waited 2m 10s for a server of shard 1 of pool p.
      - {alertname: ExpertdShardUnserved, eval_time: 3m}

  - name: A stall, seen from two nodes
    interval: 1m
    input_series:
      - series: expertd_stall_seconds{job="expertd", instance="a", group="moe", group_job="", rank="2"}
        values: 10 70 130 stale
      - series: expertd_stall_seconds{job="expertd", instance="b", group="moe", group_job="", rank="2"}
        values: 5 65 125 stale
    alert_rule_test:
      - {alertname: ExpertdStall, eval_time: 0m}
      - alertname: ExpertdStall
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: expertd, group: moe, rank: "2"}
            exp_annotations:
              summary: Group moe has waited 2m 10s for rank 2.
      - {alertname: ExpertdStall, eval_time: 4m}

  - name: A group fails
    interval: 1m
    input_series:
      - series: expertd_events_total{job="expertd", instance="a", kind="group_failed"}
        values: 0x4 1x10
      - series: expertd_events_total{job="expertd", instance="a", kind="peer_lost"}
        values: 0+1x15
    alert_rule_test:
      - {alertname: ExpertdGroupFailed, eval_time: 4m}
      - alertname: ExpertdGroupFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: expertd, instance: a}
            exp_annotations:
              summary: A group has failed, or lost a rank, on a.
      - {alertname: ExpertdGroupFailed, eval_time: 12m}

  - name: Node c dies, and the pods of a and b are only replaced
    interval: 1m
    input_series:
      - series: expertd_peers{job="expertd", instance="a", pod="old"}
        values: 2x4 stale
      - series: expertd_peer_fell_back{job="expertd", instance="a", peer="b", pod="old"}
        values: 0x4 stale
      - series: expertd_peer_fell_back{job="expertd", instance="a", peer="c", pod="old"}
        values: 0x4 stale
      - series: expertd_peers{job="expertd", instance="a", pod="new"}
        values: _x6 2x3 1x20
      - series: expertd_peer_fell_back{job="expertd", instance="a", peer="b", pod="new"}
        values: _x6 0 stale _ 0x20
      - series: expertd_peer_fell_back{job="expertd", instance="a", peer="c", pod="new"}
        values: _x6 0x3 stale
      - series: expertd_peers{job="expertd", instance="c"}
        values: 2x9 stale
      - series: expertd_peer_fell_back{job="expertd", instance="c", peer="a"}
        values: 0x9 stale
    alert_rule_test:
      - {alertname: ExpertdDeadPeer, eval_time: 9m}
      - {alertname: ExpertdDeadPeer, eval_time: 12m}
      - alertname: ExpertdDeadPeer
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: expertd, peer: c}
            exp_annotations:
              summary: Node c is lost to 1 of its peers.

  - name: A daemon is down
    interval: 1m
    input_series:
      - series: up{job="expertd", instance="a"}
        values: 1 0 0 1 0x10
      - series: up{job="other", instance="a"}
        values: 0x14
    alert_rule_test:
      - {alertname: ExpertdDown, eval_time: 2m}
      - alertname: ExpertdDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: expertd, instance: a}
            exp_annotations:
              summary: The daemon of a does not answer.

  - name: A device fails
    interval: 1m
    input_series:
      - series: expertd_device_fault{job="expertd", instance="a"}
        values: 0 0 1x5
    alert_rule_test:
      - {alertname: ExpertdDeviceFault, eval_time: 1m}
      - alertname: ExpertdDeviceFault
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: expertd, instance: a}
            exp_annotations:
              summary: A GPU or NIC of a has failed.

  - name: A port is congested
    interval: 1m
    input_series:
      - series: expertd_port_events_total{job="expertd", instance="a", device="mlx5_0", kind="ecn_marks"}
        values: 0+12000x30
      - series: expertd_port_events_total{job="expertd", instance="a", device="mlx5_0", kind="retransmits"}
        values: 0+60x30
      - series: expertd_port_events_total{job="expertd", instance="a", device="mlx5_0", kind="pause"}
        values: 0+900000x30
    alert_rule_test:
      - {alertname: ExpertdCongestion, eval_time: 8m}
      - alertname: ExpertdCongestion
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: expertd, instance: a, device: mlx5_0, kind: ecn_marks}
            exp_annotations:
              summary: mlx5_0 of a has 200 ecn_marks a second.

  - name: A quota fills
    interval: 1m
    input_series:
      - series: expertd_quota_used{job="expertd", instance="a", tenant="chat", resource="memory"}
        values: 50x4 95x30
      - series: expertd_quota_limit{job="expertd", instance="a", tenant="chat", resource="memory"}
        values: 100x35
      - series: expertd_quota_used{job="expertd", instance="a", tenant="chat", resource="groups"}
        values: 4x35
      - series: expertd_quota_limit{job="expertd", instance="a", tenant="chat", resource="groups"}
        values: 4x35
      - series: expertd_quota_used{job="expertd", instance="a", tenant="default", resource="memory"}
        values: 999x35
      - series: expertd_quota_refusals_total{job="expertd", instance="a", tenant="chat", resource="memory"}
        values: 0x24 2x10
    alert_rule_test:
      - {alertname: ExpertdQuotaNearlyUsed, eval_time: 10m}
      - alertname: ExpertdQuotaNearlyUsed
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, job: expertd, instance: a, tenant: chat}
            exp_annotations:
              summary: Tenant chat uses 95% of its memory on a.
      - {alertname: ExpertdQuotaRefused, eval_time: 22m}
      - alertname: ExpertdQuotaRefused
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning, job: expertd, instance: a, tenant: chat, resource: memory}
            exp_annotations:
              summary: Tenant chat was refused memory on a.

  - name: A certificate is not renewed
    interval: 1m
    input_series:
      - series: expertd_certificate_expiry_timestamp_seconds{job="expertd", instance="a"}
        values: 606600x60
    alert_rule_test:
      - {alertname: ExpertdCertificateExpiring, eval_time: 29m}
      - alertname: ExpertdCertificateExpiring
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, job: expertd}
            exp_annotations:
              summary: A daemon's certificate expires in 6d 23h 30m 0s.
