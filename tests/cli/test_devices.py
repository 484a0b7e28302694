import firesteel as fs


def test_devices_lists_the_cpu_first(firesteel):
    heading, cpu, *_ = firesteel("devices").out.splitlines()
    assert heading.startswith("Device") and cpu.startswith("cpu") and "cores" in cpu
    listed = firesteel("devices", "--json").json
    assert [x["name"] for x in listed] == [device.name for device in fs.devices()]
    assert 0 < listed[0]["free_bytes"] <= listed[0]["total_bytes"]
