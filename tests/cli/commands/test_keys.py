def test_a_key_works_from_its_creation_to_its_revocation(megatune, toy_service):
    megatune.set(MEGATUNE_DATA_DIR=toy_service.settings.data_dir)
    secret = megatune("keys create laptop --project research").out.strip()
    assert "already a key" in megatune("keys create laptop", exits=2).err
    listing = megatune("keys list").out
    assert "research" in listing
    assert secret not in listing

    megatune.set(MEGATUNE_API_KEY=secret)
    megatune("jobs list")
    megatune("keys revoke laptop")
    megatune("jobs list", exits=3)
    assert megatune("keys list --json").json[-1]["revoked_at"]
