// The cache's files, on a disk that misbehaves and among processes that race or die.
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <filesystem>
#include <fstream>
#include <list>

#include "cache/binaries.h"
#include "cache/bundle.h"
#include "cache/table.h"
#include "isobit/system.h"
#include "support/files.h"
#include "tests/common/failure.h"
#include "tests/common/forked.h"
#include "tests/common/scratch.h"

namespace {

// The errors that the library's next system calls get.
struct Faults {
  int rename = 0;
  int open_to_read = 0;
  int write = 0;
} faults;

int failing(int error) {
  errno = error;
  return -1;
}

}  // namespace

extern "C" int rename(const char* from, const char* to) noexcept {
  return faults.rename ? failing(faults.rename) : renameat(AT_FDCWD, from, AT_FDCWD, to);
}

extern "C" int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const unsigned mode = flags & O_CREAT ? va_arg(rest, unsigned) : 0;
  va_end(rest);
  if (faults.open_to_read && (flags & O_ACCMODE) == O_RDONLY) return failing(faults.open_to_read);
  return openat(AT_FDCWD, path, flags, mode);
}

extern "C" ssize_t write(int descriptor, const void* bytes, size_t count) {
  return faults.write ? failing(faults.write) : syscall(SYS_write, descriptor, bytes, count);
}

namespace isobit::cache {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using testing::fails_with;
using testing::Forked;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using testing::ScopedVariable;
using ::testing::SizeIs;

const Binary kBuilt{"k sm_80", "cubin", std::string("code\n\0code", 10)};

std::string contents(const std::string& path) { return read_file(path, 1 << 24); }

template <typename Body>
std::string warnings_of(const Body& body) {
  ::testing::internal::CaptureStderr();
  body();
  faults = {};
  return ::testing::internal::GetCapturedStderr();
}

Table stored() { return user_entries({"sku", "program"}); }

MATCHER(IsOneLine, "") { return std::ranges::count(arg, '\n') == 1; }

class Cache : public ::testing::Test {
 protected:
  std::string path(const char* name) const { return scratch_.path() / name; }
  std::string entry() const { return path("cache/binaries/key.bin"); }

  // Asks for a key, expects the right bytes, and tells whether they had to be built.
  static bool builds(const std::string& key = "key") {
    bool built = false;
    const auto build = [&] {
      built = true;
      return kBuilt;
    };
    EXPECT_EQ(find_or_build(key, build), kBuilt);
    return built;
  }

  // Root may write anywhere, so a test of permissions runs as nobody.
  bool passes_without_root(const std::function<void()>& body) const {
    constexpr uid_t kNobody = 65534;
    fs::permissions(scratch_.path(), fs::perms::all);
    return Forked([&] {
             ASSERT_TRUE(geteuid() != 0 || (setgid(kNobody) == 0 && setuid(kNobody) == 0));
             body();
           })
        .passes();
  }

 private:
  testing::ScratchFolder scratch_;
  ScopedVariable folder_{"ISOBIT_CACHE_DIR", path("cache")};
};

TEST_F(Cache, OfSixteenProcessesOneBuilds) {
  const auto slow_build = [&] {
    append_to_file(path("builds"), "", "x");
    usleep(200'000);
    return kBuilt;
  };
  std::list<Forked> children;
  for (int i = 0; i < 16; ++i) {
    children.emplace_back([&] { EXPECT_EQ(find_or_build("key", slow_build), kBuilt); });
  }
  for (Forked& child : children) EXPECT_TRUE(child.passes());
  EXPECT_EQ(contents(path("builds")), "x");
}

TEST_F(Cache, AKilledBuilderHoldsNobodyUp) {
  const auto die = [] {
    raise(SIGKILL);
    return kBuilt;
  };
  EXPECT_FALSE(Forked([&] { find_or_build("key", die); }).passes());
  ASSERT_TRUE(fs::exists(entry() + ".lock"));
  EXPECT_TRUE(Forked([] { EXPECT_TRUE(builds()); }).passes());
  EXPECT_FALSE(builds());
}

TEST_F(Cache, AnEmptiedHalvedFlippedSwappedOrDeletedEntryIsRebuilt) {
  builds();
  builds("other");
  const std::string sound = contents(entry());
  std::vector<std::string> damaged{"", sound.substr(0, sound.size() / 2),
                                   contents(path("cache/binaries/other.bin"))};
  for (size_t at = 0; at < sound.size(); ++at) damaged.emplace_back(sound)[at] ^= 1;
  for (const std::string& bytes : damaged) {
    write_file(entry(), bytes);
    EXPECT_TRUE(builds());
    EXPECT_FALSE(builds());
  }
  fs::remove(entry());
  EXPECT_TRUE(builds());
  fs::remove_all(path("cache"));
  EXPECT_TRUE(builds());
}

TEST_F(Cache, FailingRenamesOpensAndWritesCostOneWarningAndLeaveNoDebris) {
  const std::string warnings = warnings_of([] {
    for (const Faults fault : {Faults{.write = ENOSPC}, Faults{.rename = EEXIST}}) {
      faults = fault;
      EXPECT_TRUE(builds());
      EXPECT_TRUE(builds());
    }
  });
  EXPECT_THAT(warnings, AllOf(IsOneLine(), HasSubstr("No space left")));
  EXPECT_TRUE(fs::is_empty(path("cache/binaries")));

  warnings_of([] {
    faults.open_to_read = ESTALE;
    EXPECT_TRUE(builds());
    EXPECT_TRUE(builds());
  });
  EXPECT_FALSE(builds());
}

TEST_F(Cache, WorksWithNoHome) {
  const ScopedVariable unset[] = {
      {"ISOBIT_CACHE_DIR", std::nullopt}, {"XDG_CACHE_HOME", std::nullopt}, {"HOME", std::nullopt}};
  EXPECT_TRUE(passes_without_root([] {
    const std::string warnings = warnings_of([] {
      EXPECT_TRUE(builds() && builds());
      store_in_user_table({{.key = {"sku", "program"}}});
    });
    EXPECT_THAT(warnings, AllOf(IsOneLine(), HasSubstr("HOME is not set")));
    EXPECT_THAT(stored().entries(), SizeIs(1));
  }));
}

TEST_F(Cache, WorksReadOnlyWarmOrCold) {
  EXPECT_TRUE(passes_without_root([&] {
    builds();
    chmod(path("cache/binaries").c_str(), 0500);
    EXPECT_THAT(warnings_of([] { EXPECT_FALSE(builds()); }), IsEmpty());
    EXPECT_THAT(warnings_of([] { EXPECT_TRUE(builds("cold") && builds("colder")); }),
                AllOf(IsOneLine(), HasSubstr("Permission denied")));
    chmod(path("cache/binaries").c_str(), 0700);
  }));
}

TEST_F(Cache, IsPrivateAndRefusedIfOthersCanWriteIt) {
  builds();
  EXPECT_EQ(fs::status(path("cache")).permissions(), fs::perms::owner_all);
  fs::permissions(path("cache/binaries"), fs::perms::all);
  EXPECT_THAT(warnings_of([] { EXPECT_TRUE(builds()); }), HasSubstr("other users can write"));
  const ScopedVariable shared("ISOBIT_CACHE_SHARED", "1");
  EXPECT_FALSE(builds());
}

TEST_F(Cache, MayBeWritableByTheUsersOwnGroupAndNoOther) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can join any group";
  builds();
  chmod(path("cache").c_str(), 0770);
  EXPECT_FALSE(builds());
  constexpr gid_t kUsers = 100;
  ASSERT_EQ(chown(path("cache").c_str(), 0, kUsers), 0);
  EXPECT_TRUE(Forked([] {
                ASSERT_EQ(setgid(kUsers), 0);
                EXPECT_THAT(warnings_of([] { EXPECT_TRUE(builds()); }), HasSubstr("other users"));
              }).passes());
}

TEST_F(Cache, StaysWithinItsLimitByDroppingTheLeastRecentlyUsed) {
  const ScopedVariable limit("ISOBIT_CACHE_LIMIT_MB", "1");
  const auto large = [] { return Binary{"k", "cubin", std::string(400'000, 'x')}; };
  const auto age = [&](const char* name, int hours) {
    fs::last_write_time(path(name), fs::file_time_type::clock::now() - std::chrono::hours(hours));
  };
  find_or_build("a", large);
  find_or_build("b", large);
  write_file(path("cache/binaries/abandoned.tmp"), "");
  age("cache/binaries/abandoned.tmp", 48);
  age("cache/binaries/a.bin", 2);
  age("cache/binaries/b.bin", 1);
  find_or_build("a", large);
  find_or_build("c", large);
  EXPECT_THAT(cache_entries(), SizeIs(2));
  EXPECT_FALSE(fs::exists(path("cache/binaries/b.bin")));
  EXPECT_FALSE(fs::exists(path("cache/binaries/abandoned.tmp")));
}

TEST_F(Cache, PruningRemovesDamageAndSparesTablesAndNewerFiles) {
  builds();
  store_in_user_table({{.key = {"sku"}}});
  write_file(path("cache/binaries/bad.bin"), "bad");
  write_file(path("cache/binaries/new.bin"), "isobit-binary 2\n");
  EXPECT_THAT(warnings_of([] { EXPECT_TRUE(builds("new")); }), HasSubstr("version 2"));
  const auto is_sound = [](const CacheEntry& each) { return each.problem.empty(); };
  EXPECT_EQ(std::ranges::count_if(cache_entries(), is_sound), 2);
  EXPECT_THAT(prune_cache().at(0).problem, HasSubstr("bad.bin"));
  EXPECT_EQ(prune_cache(0).at(0).label, kBuilt.label);
  EXPECT_THAT(cache_entries(), SizeIs(2));
  EXPECT_EQ(contents(path("cache/binaries/new.bin")), "isobit-binary 2\n");
}

TableEntry entry_for(int64_t bucket, const std::string& schedule = "map", double time = 1) {
  return {.key = {"sku", "program", true, {bucket}}, .schedule = schedule, .microseconds = time};
}

TEST_F(Cache, ProcessesThatStoreResultsTogetherLoseNone) {
  std::list<Forked> children;
  for (int child = 0; child < 8; ++child) {
    children.emplace_back([child] {
      for (int i = 0; i < 5; ++i) store_in_user_table({entry_for(5 * child + i)});
    });
  }
  for (Forked& child : children) EXPECT_TRUE(child.passes());
  EXPECT_THAT(stored().entries(), SizeIs(40));
}

TEST_F(Cache, ADamagedTableKeepsItsSoundLinesAndACopy) {
  store_in_user_table({entry_for(1), entry_for(2)});
  const std::string file = user_table_path("sku");
  const std::string cut = contents(file).substr(0, contents(file).size() - 9);
  write_file(file, cut);
  EXPECT_THAT([&] { Table::read(file); },
              fails_with(ErrorKind::Argument, "sku.jsonl:3 is damaged"));
  EXPECT_THAT(warnings_of([] { EXPECT_THAT(stored().entries(), SizeIs(1)); }), IsOneLine());
  warnings_of([] { store_in_user_table({entry_for(4)}); });
  EXPECT_THAT(Table::read(file).entries(), SizeIs(2));
  EXPECT_EQ(contents(file + ".damaged"), cut);
}

TEST_F(Cache, ATableWhoseWriterDiedAtAnyByteLosesNothingAndIsSound) {
  const std::string file = user_table_path("sku");
  store_in_user_table({entry_for(1)});
  const std::string before = contents(file);
  const std::string line = line_of(entry_for(2));
  std::vector<std::string> remains{line};
  for (size_t length = 0; length < line.size(); ++length) {
    remains.push_back("#" + line.substr(1, length));
  }
  for (const std::string& cut : remains) {
    write_file(file, before + cut);
    const size_t finished = cut == line ? 2 : 1;
    EXPECT_THAT(stored().entries(), SizeIs(finished));
    EXPECT_EQ(cache_entries().at(0).problem, "");
    store_in_user_table({entry_for(4)});
    EXPECT_THAT(Table::read(file).entries(), SizeIs(finished + 1));
  }
}

TEST_F(Cache, ATableFollowsOtherProcessesAndEditsAndStaysLean) {
  const std::string file = user_table_path("sku");
  for (int time = 1; time <= 20; ++time) {
    const TableEntry entry = entry_for(time % 3, "map", time);
    EXPECT_TRUE(Forked([&] { store_in_user_table({entry}); }).passes());
    EXPECT_EQ(stored().entries().at(entry.key), entry);
    EXPECT_EQ(stored().entries(), Table::read(file).entries());
    EXPECT_LE(std::ranges::count(contents(file), '\n'), 7);
  }
  // An editor may write a longer file in the old one's place.
  Table edited;
  for (int bucket = 10; bucket < 20; ++bucket) edited.set(entry_for(bucket));
  std::ofstream(file) << edited.text();
  EXPECT_EQ(stored().entries(), edited.entries());
}

TEST_F(Cache, ANewerTableIsLeftUntouched) {
  store_in_user_table({entry_for(1)});
  const std::string newer = R"({"format":"isobit-table","version":2})";
  write_file(user_table_path("sku"), newer);
  EXPECT_THAT(warnings_of([] { store_in_user_table({entry_for(2)}); }), HasSubstr("version 2"));
  EXPECT_EQ(contents(user_table_path("sku")), newer);
}

TEST_F(Cache, ASkuFromAFileStaysInTheFolder) {
  store_in_user_table({{.key = {"../../escape"}}});
  EXPECT_EQ(fs::path(cache_entries().at(0).path).parent_path(), path("cache/tables"));
}

TEST(Table, MergesToTheSameTextInAnyOrder) {
  std::array<Table, 3> shards;
  shards[0].set(entry_for(1, "slow", 2));
  shards[1].set(entry_for(1, "tied b", 1));
  shards[2].set(entry_for(1, "tied a", 1));
  shards[2].set(entry_for(2));
  std::array order{0, 1, 2};
  do {
    Table merged;
    for (const int shard : order) merged.merge(shards[shard]);
    EXPECT_EQ(merged.text(), shards[2].text());
  } while (std::ranges::next_permutation(order).found);
}

TEST(Table, RefusesDeepNestingAndSizesThatAreNoIntegers) {
  const std::string deep = std::string(500'000, '[') + std::string(500'000, ']');
  for (const auto& [value, cause] : std::map<std::string, std::string>{
           {deep, "nests deeper"},
           {"[1e32]", "not a whole number"},
           {"[2.5]", "not a whole number"},
           {R"([1],"microseconds":null)", R"("microseconds" can't be null)"}}) {
    const std::string text = Table().text() + R"({"bucket":)" + value +
                             R"(,"sku":"s","program":"p","aligned":true,"schedule":"map"})";
    EXPECT_THAT([&] { Table::parse(text, "t"); }, fails_with(ErrorKind::Argument, cause));
    std::string damage;
    EXPECT_THAT(Table::parse(text, "t", &damage).entries(), SizeIs(0));
    EXPECT_THAT(damage, HasSubstr("t:2 is damaged"));
  }
}

// Files that version 1 of each format wrote. Every later release must read them.
TEST(StoredFormats, OfVersionOneAreRead) {
  const TableEntry entry{{"sm_90a-132", "0123456789abcdef", true, {8}},
                         "k",
                         "D=64 T=5",
                         "map threads=128",
                         1.5,
                         2.25,
                         1,
                         5120,
                         {{"map", 2.25}}};
  const Table table = Table::read("tests/cache/data/version1.jsonl");
  EXPECT_EQ(table.entries().at(entry.key), entry);
  EXPECT_EQ(Table::parse(table.text(), "").entries(), table.entries());
  EXPECT_EQ(read_binary("tests/cache/data/version1.bin"), kBuilt);
  const Bundle bundle = Bundle::read("tests/cache/data/version1.bundle");
  EXPECT_EQ(bundle.table.entries(), table.entries());
  EXPECT_EQ(bundle.binaries.at("version1"), kBuilt);
}

TEST(TextFiles, ReadAlikeHoweverTheyWereSaved) {
  using namespace std::literals;
  const std::string clean = "a\né😀\n";
  for (const std::string_view saved :
       {"\xef\xbb\xbf"
        "a\r\né😀\r"sv,
        "\xff\xfe"
        "a\0\r\0\n\0\xe9\0\x3d\xd8\0\xde\n\0"sv,
        "a\0\n\0\xe9\0\x3d\xd8\0\xde\n\0"sv, "\xfe\xff\0a\0\n\0\xe9\xd8\x3d\xde\0\0\n"sv,
        "\0a\0\n\0\xe9\xd8\x3d\xde\0\0\n"sv}) {
    EXPECT_EQ(decode_text(saved, "file"), clean);
  }
  for (const std::string_view broken : {"\xff\xfe"
                                        "a"sv,
                                        "a\0\0\xde"sv, "abc\0"sv}) {
    EXPECT_THAT([&] { decode_text(broken, "file"); }, fails_with(ErrorKind::Argument, "UTF-16"));
  }
  EXPECT_THAT([] { read_text_file("/dev/zero", 100); }, fails_with(ErrorKind::Argument, "limit"));
}

}  // namespace
}  // namespace isobit::cache
