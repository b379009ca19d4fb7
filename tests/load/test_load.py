from tests.load.run import run_locust


def test_a_short_mixed_load_gets_only_right_answers(start_server):
    server = start_server(bundle="clothing")
    assert run_locust(server, "--run-time", "4s") == 0
    assert server.metric("oodguard_predictions_total") > 0
    assert server.metric("oodguard_threshold_revision") > 1
