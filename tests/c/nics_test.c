/* The NIC survey, on mocked verbs and made-up interfaces, routes and sysfs. */
#include "server/nics/nics.h"
#include "tests/c/check.h"

#include <ftw.h>
#include <limits.h>
#include <linux/capability.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define ETH0 "192.0.2.1"
#define HIDDEN_GIDS "mlx5_0 gids=x,x,x,x,x,x,v1/198.51.100.7,v2/198.51.100.7,-"
#define assert_holds(text, part) assert_non_null(strstr(text, part))

static char root[PATH_MAX];
static xpd_host_t host;
static xpd_nic_wishes_t wishes;
static xpd_nics_t nics;

static const struct {
    char *name;
    const char *address;
    unsigned flags;
} addresses[] = {
    {"lo", "127.0.0.1", IFF_UP},     {"eth0", NULL, IFF_UP},
    {"eth0", ETH0, IFF_UP},          {"eth0", "fe80::1%2", IFF_UP},
    {"eth1", "fe80::1%3", IFF_UP},   {"eth1:web", "192.0.2.9", IFF_UP},
    {"eth1", "2001:db8::1", IFF_UP}, {"eth2", "192.0.2.3", 0},
    {"eth3", NULL, IFF_UP},
};

static bool can_drive(const char *port)
{
    return strncmp(port, "new", 3) == 0;
}

static int set_up(UNUSED void **state)
{
    static struct ifaddrs entries[COUNT(addresses)];
    static struct sockaddr_storage storage[COUNT(addresses)];
    for (size_t i = 0; i < COUNT(addresses); i++) {
        entries[i] = (struct ifaddrs){.ifa_next = i + 1 < COUNT(entries) ? &entries[i + 1] : NULL,
                                      .ifa_name = addresses[i].name,
                                      .ifa_flags = addresses[i].flags};
        struct addrinfo *found;
        if (addresses[i].address && getaddrinfo(addresses[i].address, NULL, NULL, &found) == 0) {
            entries[i].ifa_addr = memcpy(&storage[i], found->ai_addr, found->ai_addrlen);
            freeaddrinfo(found);
        }
    }
    host = (xpd_host_t){root, entries, UINT64_MAX};
    wishes = (xpd_nic_wishes_t){.listen_host = ETH0, .gid_index = -1, .can_drive_efa = can_drive};
    char pattern[] = "/tmp/expertd-nics-XXXXXX";
    return mkdtemp(pattern) && realpath(pattern, root) ? 0 : -1;
}

static int remove_one(const char *path, UNUSED const struct stat *status, UNUSED int kind,
                      UNUSED struct FTW *walk)
{
    return remove(path);
}

static int tear_down(UNUSED void **state)
{
    return nftw(root, remove_one, 16, FTW_DEPTH | FTW_PHYS);
}

/* Gives the path under the root, and makes the folders above it. */
static char *prepare(const char *folder, const char *name, char path[PATH_MAX])
{
    assert_true(snprintf(path, PATH_MAX, "%s/%s/%s", root, folder, name) < PATH_MAX);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    return path;
}

static void put(const char *folder, const char *name, const char *text)
{
    char path[PATH_MAX];
    FILE *file = fopen(prepare(folder, name, path), "we");
    if (!file)
        abort();
    fputs(text, file);
    fclose(file);
}

static xpd_status_t survey(const char *verbs)
{
    setenv("MOCK_VERBS", verbs, 1);
    return xpd_survey_host(&host, &wishes, &nics);
}

/* The used ports and then the TCP interface, split by spaces. */
static const char *chosen(const char *verbs)
{
    static char text[4096];
    assert_ok(survey(verbs));
    int length = 0;
    for (uint32_t i = 0; i < nics.count; i++) {
        assert_int_equal(nics.ports[i].used, !nics.ports[i].unused_reason[0]);
        if (nics.ports[i].used)
            length += sprintf(text + length, "%s ", nics.ports[i].name);
    }
    assert_int_equal(length > 0, !nics.no_rdma_reason[0]);
    sprintf(text + length, "%s", nics.tcp_device);
    return text;
}

static void lists_every_port_in_order(UNUSED void **state)
{
    assert_string_equal(chosen("mlx5_10 link=infiniband speed=128; mlx5_2 width=16 speed=64;"
                               "mlx5_2 state=down width=0"),
                        "mlx5_10:1 eth0");
    assert_int_equal(nics.count, 3);
    assert_string_equal(nics.ports[0].state, "active");
    assert_string_equal(nics.ports[0].link_layer, "ethernet");
    assert_int_equal(nics.ports[0].rate_mbps, 100000);
    assert_string_equal(nics.ports[0].pci_path, "");
    assert_string_equal(nics.ports[1].name, "mlx5_2:2");
    assert_string_equal(nics.ports[1].state, "down");
    assert_int_equal(nics.ports[1].rate_mbps, 0);
    assert_string_equal(nics.ports[2].link_layer, "infiniband");
    assert_int_equal(nics.ports[2].rate_mbps, 400000);
    assert_int_equal(nics.ports[2].gid_index, -1);
}

static void says_why_it_uses_no_rdma(UNUSED void **state)
{
    const char *const cases[][4] = {
        {"", ETH0, NULL, "finds no RDMA device"},
        {"nosys", ETH0, NULL, "the kernel has no RDMA support"},
        {"a state=down; b state=armed", ETH0, NULL, "a:1 is down, b:1 is not active"},
        {"a state=init", ETH0, NULL, "subnet manager"},
        {"a gids=x,v1/192.0.2.1,v2/::", ETH0, NULL, "a:1 has no RoCE v2 GID"},
        {"a link=iwarp", ETH0, NULL, "not InfiniBand, RoCE or EFA"},
        {"a link=efa", ETH0, NULL, "a:1 is EFA, which needs UCX 1.19"},
        {"a fail=open", ETH0, NULL, "a:1 cannot be opened (Permission denied)"},
        {"a fail=device", ETH0, NULL, "a:1 cannot be queried"},
        {"a fail=port", ETH0, NULL, "a:1 cannot be queried"},
        {"a", "127.0.0.1", NULL, "loopback"},
        {"a", ETH0, "eth1", "--net-devices names no RDMA port"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        wishes = (xpd_nic_wishes_t){cases[i][1], cases[i][2], -1, false, can_drive};
        assert_null(strchr(chosen(cases[i][0]), ':'));
        assert_holds(nics.no_rdma_reason, cases[i][3]);
        assert_int_equal(xpd_nics_nearest(&nics, NULL, 0), -1);
        wishes.require_rdma = true;
        assert_fails(survey(cases[i][0]), XPD_ERR_UNSUPPORTED, cases[i][3]);
    }
}

static void keeps_the_ports_that_carry_most_together(UNUSED void **state)
{
    const char *const cases[][2] = {
        {"a width=1; b link=infiniband speed=128", "b:1 eth0"},
        {"a speed=128; b link=infiniband speed=128", "b:1 eth0"},
        {"a speed=128; b speed=128; c link=infiniband speed=128", "a:1 b:1 eth0"},
        {"a speed=64; b speed=64; c speed=64; d speed=128", "a:1 b:1 c:1 eth0"},
        {"a speed=64; b speed=64; c speed=128", "c:1 eth0"},
        {"a; b link=infiniband speed=128 state=down", "a:1 eth0"},
        {"a width=0; b width=0", "a:1 b:1 eth0"},
        {"a; new0 link=efa; new1 link=efa", "new0:1 new1:1 eth0"},
        {"a; old0 link=efa; old1 link=efa", "a:1 eth0"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_string_equal(chosen(cases[i][0]), cases[i][1]);
    wishes.devices = "a,b";
    assert_string_equal(chosen("a; b speed=128; c speed=128"), "a:1 b:1 eth0");
    assert_fails(survey("a; b link=infiniband"), XPD_ERR_INVALID, "b:1 on infiniband and a:1 on");
}

static void chooses_the_best_gid(UNUSED void **state)
{
    const struct {
        const char *verbs;
        int index;
        const char *gid;
    } cases[] = {
        {HIDDEN_GIDS, 7, "::ffff:198.51.100.7"},
        {"a gids=v2/fe80::2,v2/2001:db8::2,-,v2/192.0.2.5,v2/192.0.2.6", 3, "::ffff:192.0.2.5"},
        {"a gids=v2/fe80::2,v1/192.0.2.1,v2/2001:db8::2", 2, "2001:db8::2"},
        {"a gids=v1/fe80::2,v2/fe80::2", 1, "fe80::2"},
        {"a gids=v2/192.0.2.5,v1/192.0.2.1,v2/192.0.2.1", 2, "::ffff:" ETH0},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        assert_ok(survey(cases[i].verbs));
        assert_int_equal(nics.ports[0].gid_index, cases[i].index);
        assert_string_equal(nics.ports[0].gid, cases[i].gid);
    }
}

static void checks_a_given_gid_on_used_ports(UNUSED void **state)
{
    wishes.gid_index = 3;
    assert_fails(survey(HIDDEN_GIDS), XPD_ERR_INVALID, "GID index 3 of mlx5_0:1 is unreadable");
    wishes.gid_index = 8;
    assert_fails(survey(HIDDEN_GIDS), XPD_ERR_INVALID, "GID index 8 of mlx5_0:1 is empty");
    wishes.gid_index = 9;
    assert_fails(survey(HIDDEN_GIDS), XPD_ERR_INVALID, "9 of mlx5_0:1 is out of range");
    wishes.gid_index = 0;
    assert_fails(survey("a link=infiniband gids=ib/fe80::"), XPD_ERR_INVALID, "a:1 is empty");
    assert_ok(survey("a link=infiniband gids=ib/fe80::9"));
    assert_int_equal(nics.ports[0].gid_index, 0);
    wishes.gid_index = 6;
    wishes.devices = "mlx5_0";
    assert_string_equal(chosen(HIDDEN_GIDS "; mlx5_1"), "mlx5_0:1 eth0");
    assert_int_equal(nics.ports[0].gid_index, 6);
}

static void follows_the_listen_address(UNUSED void **state)
{
    const char *const cases[][2] = {
        {"127.3.2.1", "lo"},         {"::1", "lo"},
        {"::ffff:127.0.0.1", "lo"},  {"localhost", "lo"},
        {ETH0, "a:1 eth0"},          {"192.0.2.9", "a:1 eth1"},
        {"2001:db8::1", "a:1 eth1"}, {"fe80::1%3", "a:1 eth1"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        wishes.listen_host = cases[i][0];
        assert_string_equal(chosen("a"), cases[i][1]);
    }
    wishes.listen_host = "192.0.2.77";
    assert_fails(survey("a"), XPD_ERR_INVALID, "no interface holds the listen address 192.0.2.77");
    wishes.devices = "eth1";
    assert_string_equal(chosen("a"), "eth1");
}

static void takes_the_default_route_for_a_wildcard(UNUSED void **state)
{
    wishes.listen_host = "::";
    assert_fails(survey("a"), XPD_ERR_INVALID, "no default route, so name the interface");
    put("proc/net", "ipv6_route",
        "0 00 0 00 0 00000001 1 0 00200200 lo\n"
        "2 40 0 00 0 00000100 1 0 00000001 eth0\n"
        "0 00 0 00 f 00000400 1 0 00000003 eth1\n");
    assert_string_equal(chosen("a"), "a:1 eth1");
    wishes.listen_host = "0.0.0.0";
    put("proc/net", "route",
        "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\tMTU\tWindow\tIRTT\n"
        "*\t00000000\t00000000\t0001\t0\t0\t0\t00000000\t0\t0\t0\n"
        "tun0\t00000000\t00000000\t0001\t0\t0\t0\t00000080\t0\t0\t0\n"
        "eth1\t00000000\tFE0200C0\t0003\t0\t0\t600\t00000000\t0\t0\t0\n"
        "eth0\t00000000\tFE0200C0\t0003\t0\t0\t100\t00000000\t0\t0\t0\n");
    assert_string_equal(chosen("a"), "a:1 eth0");
}

static const char three_devices[] = "mlx5_0; mlx5_0; mlx5_1; mlx5_1 state=down; mlx5_10 state=down";

static void takes_named_devices(UNUSED void **state)
{
    const char *const cases[][2] = {
        {"mlx5_0", "mlx5_0:1 mlx5_0:2 lo"},
        {"mlx5_0:2,", "mlx5_0:2 lo"},
        {" mlx5_1  mlx5_0:1, eth1 ,eth1,mlx5_1:1", "mlx5_0:1 mlx5_1:1 eth1"},
        {"eth0", "eth0"},
        {" ,", "lo"},
    };
    wishes.listen_host = "127.0.0.1";
    for (size_t i = 0; i < COUNT(cases); i++) {
        wishes.devices = cases[i][0];
        assert_string_equal(chosen(three_devices), cases[i][1]);
    }
    wishes = (xpd_nic_wishes_t){"0.0.0.0", "mlx5_1,eth0", -1, true, can_drive};
    assert_string_equal(chosen(three_devices), "mlx5_1:1 ");
}

static void refuses_wrong_names(UNUSED void **state)
{
    char long_name[300] = "";
    memset(long_name, 'm', sizeof long_name - 1);
    const struct {
        const char *devices;
        xpd_status_t status;
        const char *text;
    } cases[] = {
        {"mlx5_0,mlx5", XPD_ERR_INVALID, "mlx5, which does not exist"},
        {"mlx5_0:3", XPD_ERR_INVALID, "mlx5_0:3, which does not exist"},
        {"mlx5_0:", XPD_ERR_INVALID, "mlx5_0:, which does not exist"},
        {long_name, XPD_ERR_INVALID, "mmm, which does not exist"},
        {"mlx5_1:2", XPD_ERR_DEVICE, "mlx5_1:2 is down"},
        {"mlx5_10", XPD_ERR_DEVICE, "mlx5_10:1 is down"},
        {"eth2", XPD_ERR_DEVICE, "eth2, which is down or has no address"},
        {"eth3", XPD_ERR_DEVICE, "eth3, which is down or has no address"},
        {"eth0 eth1", XPD_ERR_INVALID, "two TCP interfaces, eth0 and eth1"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        wishes.devices = cases[i].devices;
        assert_fails(survey(three_devices), cases[i].status, cases[i].text);
        assert_holds(xpd_last_error(), "RDMA ports: mlx5_0:1, mlx5_0:2, mlx5_1:1, mlx5_1:2 (down), "
                                       "mlx5_10:1 (down). Interfaces: lo, eth0, eth1");
    }
}

static void finds_a_named_port_among_too_many(UNUSED void **state)
{
    char verbs[1024];
    for (int i = 0, length = 0; i < 40; i++)
        length += sprintf(verbs + length, "mlx5_%d;", i);
    assert_fails(survey(verbs), XPD_ERR_CAPACITY, "40 RDMA ports");
    wishes.devices = "mlx5_39";
    assert_string_equal(chosen(verbs), "mlx5_39:1 eth0");
    assert_int_equal(nics.count, XPD_MAX_NICS);
    wishes.devices = "mlx5_40";
    assert_fails(survey(verbs), XPD_ERR_INVALID, "... Interfaces: lo");
}

static void needs_locked_memory_only_for_rdma(UNUSED void **state)
{
    host.locked_memory_limit = 2 * XPD_LOCKED_BYTES_PER_PORT;
    assert_ok(survey("a; b; c state=down"));
    host.locked_memory_limit--;
    assert_fails(survey("a; b"), XPD_ERR_NO_MEMORY, "2 ports needs 268435456 bytes");
    host.locked_memory_limit = 65536;
    assert_fails(survey("a"), XPD_ERR_NO_MEMORY, "limit is 65536 bytes");
    wishes.devices = "eth0";
    assert_string_equal(chosen("a"), "eth0");
}

static void raises_the_soft_limit(UNUSED void **state)
{
    /* In a child, as neither the hard limit nor the capabilities can be had back. */
    pid_t child = fork();
    if (child == 0) {
        struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
        struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
        wishes.listen_host = "127.0.0.1";
        unsetenv("MOCK_VERBS");
        _exit(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){4096, 65536}) != 0 ||
              syscall(SYS_capset, &header, none) != 0 ||
              xpd_nics_survey(&wishes, &nics) != XPD_OK || nics.locked_memory_limit != 65536);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

/* Makes a device's folder under sys/devices, and a link to it. */
static void plug(const char *link, const char *device, const char *numa_node)
{
    char folder[256], from[PATH_MAX], to[PATH_MAX];
    snprintf(folder, sizeof folder, "sys/devices/%s", device);
    put(folder, numa_node ? "numa_node" : "uevent", numa_node ? numa_node : "");
    assert_int_equal(symlink(prepare(folder, "", to), prepare("sys", link, from)), 0);
}

static void finds_the_nearest_port(UNUSED void **state)
{
#define SWITCH "pci0000:3a/0000:3a:00.0/0000:3b:00.0/"
    plug("class/a/device", SWITCH "0000:3c:08.0/0000:3e:00.0", "0\n");
    plug("class/b/device", SWITCH "0000:3c:08.0/0000:3e:00.1", "0\n");
    plug("class/c/device", "pci0000:3a/0000:3a:02.0/0000:4a:00.0", "0\n");
    plug("bus/pci/devices/0000:86:00.0", "pci0000:85/0000:86:00.0", "1\n");
    plug("class/d/device", "pci0000:85/0000:86:00.0/mlx5_core.sf.2", NULL);
    plug("class/e/device", SWITCH "0000:3c:00.0/0000:3d:00.1", "0\n");
    plug("class/f/device", "virtual/net/veth0", NULL);
    plug("bus/pci/devices/0000:3d:00.0", SWITCH "0000:3c:00.0/0000:3d:00.0", "0\n");
    plug("bus/pci/devices/0000:4b:00.0", "pci0000:3a/0000:3a:02.0/0000:4b:00.0", "0\n");
    plug("bus/pci/devices/0000:3f:00.0", "pci0000:3f/0000:3f:00.0", "1\n");
    plug("bus/pci/devices/0000:d8:00.0", "pci0000:d7/0000:d8:00.0", "-1\n");
    char verbs[2048];
    for (int name = 'a', length = 0; name <= 'f'; name++)
        length += sprintf(verbs + length, "%c sysfs=%.200s/sys/class/%c;", name, root, name);
    wishes.devices = "a b c d f";
    assert_ok(survey(verbs));
    assert_string_equal(nics.ports[0].pci_path + strlen(root),
                        "/sys/devices/" SWITCH "0000:3c:08.0/0000:3e:00.0");
    assert_string_equal(nics.ports[5].pci_path, "");

    /* A GPU, and the port that it gets in each turn. */
    const char *const cases[][2] = {
        {"0000:3d:00.0", "abab"},   {"00000000:3D:00.0", "abab"}, {"0000:4b:00.0", "cc"},
        {"0000:3f:00.0", "dd"},     {"0000:d8:00.0", "abcdfa"},   {NULL, "abcdfa"},
        {"0000:99:00.0", "abcdfa"}, {"nonsense", "abcdfa"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        for (uint32_t turn = 0; cases[i][1][turn]; turn++)
            assert_int_equal('a' + xpd_topology_nearest(root, &nics, cases[i][0], turn),
                             cases[i][1][turn]);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(lists_every_port_in_order),
        TEST(says_why_it_uses_no_rdma),
        TEST(keeps_the_ports_that_carry_most_together),
        TEST(chooses_the_best_gid),
        TEST(checks_a_given_gid_on_used_ports),
        TEST(follows_the_listen_address),
        TEST(takes_the_default_route_for_a_wildcard),
        TEST(takes_named_devices),
        TEST(refuses_wrong_names),
        TEST(finds_a_named_port_among_too_many),
        TEST(needs_locked_memory_only_for_rdma),
        TEST(raises_the_soft_limit),
        TEST(finds_the_nearest_port),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
