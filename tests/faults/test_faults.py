from tests.faults.campaign import start_campaign


def test_jobs_come_through_one_fault_of_each_kind(tmp_path):
    with start_campaign(tmp_path, seed=0, lease_seconds=5) as campaign:
        campaign.run(len(campaign.faults))
    assert set(campaign.struck) == {fault.__name__ for fault in campaign.faults}
