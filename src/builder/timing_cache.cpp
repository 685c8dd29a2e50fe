#include "builder/timing_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "builder/json_file.h"

namespace tempra::builder {
namespace {

namespace fs = std::filesystem;

constexpr int kFormat = 1;
constexpr std::string_view kEntryKeys[] = {"region", "layer",   "summary",      "note",
                                           "kind",   "device",  "architecture", "libraries",
                                           "tf32",   "threads", "preferred",    "candidates"};
constexpr std::string_view kCandidateKeys[] = {"tactic",    "source",  "time_us",
                                               "workspace", "checked", "rejected"};

/// Locks the file's folder, since the file itself is replaced on each write.
class FolderLock {
 public:
  explicit FolderLock(const fs::path& file)
      : descriptor_(open(file.has_parent_path() ? file.parent_path().c_str() : ".",
                         O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
    if (descriptor_ < 0) {
      fail(ErrorCode::io, "cannot use the timing cache {}: {}", quote(file.string()),
           std::generic_category().message(errno));
    }
    while (flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) {
    }
  }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock() { close(descriptor_); }

 private:
  int descriptor_;
};

/// As it will be when it has been written and read back.
std::string as_stored(const std::string& text) { return Json::parse(to_text(text)); }

TimingCache::Setup read_setup(const JsonFile& file, const Json& entry) {
  for (const char* key : {"region", "kind", "device", "architecture"}) file.required(entry, key);
  TimingCache::Setup setup{file.text(entry, "kind"),         file.text(entry, "device"),
                           file.text(entry, "architecture"), {},
                           file.flag(entry, "tf32"),         file.count(entry, "threads")};
  const Json& libraries = file.required(entry, "libraries");
  file.expect(libraries.is_object(), libraries, "an object of versions by name");
  for (const auto& item : libraries.items()) {
    setup.libraries[item.key()] = file.text(libraries, item.key().c_str());
  }
  return setup;
}

/// The file as it is now. Whoever makes one holds the lock.
class Contents {
 public:
  Contents(const fs::path& path, const TimingCache::Setup& setup) : path_(path) {
    std::error_code error;
    if (!fs::exists(path, error)) return;
    auto mapped = MappedFile::open(path);
    std::string_view bytes = mapped->bytes();
    if (bytes.find_first_not_of(" \t\r\n") == bytes.npos) return;
    // A model or an engine that was named by mistake must stay where it is.
    if (std::string_view("{[ \t\r\n\0\xef\xfe\xff", 10).find(bytes.front()) == bytes.npos) {
      not_a_cache();
    }
    std::optional<JsonFile> file;
    note_mistake([&] { file.emplace(quote(path.string()), bytes); });
    if (file) read(*file, setup);
    if (!mistake_.empty()) set_aside(bytes);
  }

  void write() const {
    std::string text = "{\n";
    for (const auto& item : others_.items()) {
      text += fmt::format(" {}: {},\n", to_text(item.key()), to_text(item.value()));
    }
    text +=
        fmt::format(" \"entries\": [\n{}\n ]\n}}\n",
                    join(entries, ",\n", [](const Entry& entry) { return lay_out(entry.json); }));
    AtomicFile out(path_);
    out.write(text);
    out.commit();
  }

  struct Entry {
    Json json;
    std::string region;  ///< Empty for an entry of another setup.
    Timings timings;
  };
  std::vector<Entry> entries;
  bool writable = true;  ///< False for a damaged file of which no copy could be kept.

 private:
  /// A line for each field and each candidate, so that files diff and merge well.
  static std::string lay_out(const Json& entry) {
    if (!entry.is_object()) return "  " + to_text(entry);
    auto field = [](const auto& item) {
      const Json& value = item.value();
      return fmt::format("   {}: {}", to_text(item.key()),
                         value.is_array() && !value.empty()
                             ? "[\n    " + join(value, ",\n    ", to_text) + "\n   ]"
                             : to_text(value));
    };
    return "  {\n" + join(entry.items(), ",\n", field) + "\n  }";
  }

  [[noreturn]] void not_a_cache() const {
    fail(ErrorCode::invalid_argument, "{} is not a timing cache; name another file",
         quote(path_.string()));
  }

  bool note_mistake(const std::function<void()>& reading) {
    try {
      reading();
      return false;
    } catch (const Error& error) {
      if (mistake_.empty()) mistake_ = error.what();
      return true;
    }
  }

  void read(const JsonFile& file, const TimingCache::Setup& setup) {
    const Json& root = file.root();
    // So must sound JSON that is about something else.
    if (root.is_object() && !root.empty() && !root.contains("entries") &&
        (root.size() > 1 || !root.contains("format"))) {
      not_a_cache();
    }
    if (root.contains("format") && root["format"].is_number() && root["format"] > kFormat) {
      fail(ErrorCode::unsupported, "the timing cache {} is from a newer release; name another file",
           quote(path_.string()));
    }
    bool hopeless = note_mistake([&] {
      file.expect(root.is_object(), root, "an object");
      const Json& format = file.required(root, "format");
      file.expect(format == kFormat, format, "1");
      const Json& list = file.required(root, "entries");
      file.expect(list.is_array(), list, "a list");
    });
    if (hopeless) return;
    for (const auto& item : root.items()) {
      if (item.key() != "entries") others_[item.key()] = item.value();
    }
    for (const Json& json : root["entries"]) {
      note_mistake([&] {
        Entry entry{json};
        if (json.contains("region") || json.contains("candidates")) {
          file.expect_object(json, kEntryKeys);
          entry.timings = Timings::read(file, json);
          if (read_setup(file, json) == setup) entry.region = file.text(json, "region");
        }
        entries.push_back(std::move(entry));
      });
    }
  }

  /// Keeps the bytes under another name, and leaves the file with the entries that are sound.
  void set_aside(std::string_view bytes) {
    std::error_code ignored;
    fs::path aside = path_.string() + ".damaged";
    for (int i = 2; fs::exists(aside, ignored); ++i) {
      aside = fmt::format("{}.damaged{}", path_.string(), i);
    }
    std::string outcome = "it is set aside as " + quote(aside.string());
    try {
      AtomicFile copy(aside);
      copy.write(bytes);
      copy.commit();
      write();
    } catch (const Error& error) {
      writable = false;
      outcome = fmt::format("it cannot be set aside, and is left as it is: {}", error.what());
    }
    log_line(Severity::warning, "the timing cache is damaged: {}; {}", mistake_, outcome);
  }

  fs::path path_;
  Json others_ = {{"format", kFormat}};
  std::string mistake_;  // The first.
};

Json new_entry(const TimingCache::Key& key, const TimingCache::Setup& setup) {
  return {{"region", key.region},         {"layer", key.layer},
          {"summary", key.summary},       {"kind", setup.kind},
          {"device", setup.device},       {"architecture", setup.architecture},
          {"libraries", setup.libraries}, {"tf32", setup.tf32},
          {"threads", setup.threads}};
}

}  // namespace

const Timings::Record* Timings::find(const std::string& tactic) const {
  auto found = std::find_if(records.begin(), records.end(),
                            [&](const Record& record) { return record.result.tactic == tactic; });
  return found == records.end() ? nullptr : &*found;
}

void Timings::merge(Timings newer) {
  for (Record& old : records) {
    if (newer.find(old.result.tactic) == nullptr) newer.records.push_back(std::move(old));
  }
  *this = std::move(newer);
}

Timings Timings::read(const JsonFile& file, const Json& entry) {
  constexpr double kMostMicroseconds = 1e11;
  Timings timings{file.text(entry, "preferred"), {}};
  const Json& candidates = file.required(entry, "candidates");
  file.expect(candidates.is_array(), candidates, "a list");
  for (const Json& item : candidates) {
    file.expect_object(item, kCandidateKeys);
    file.required(item, "tactic");
    Record record{
        {file.text(item, "tactic"), {}, file.count(item, "workspace"), file.text(item, "rejected")},
        file.text(item, "source"),
        file.flag(item, "checked")};
    if (const Json* time = JsonFile::find(item, "time_us")) {
      file.expect(time->is_number() && *time >= 0, *time, "a number that is not negative");
      record.result.time_us = std::min(time->get<double>(), kMostMicroseconds);
    }
    timings.records.push_back(std::move(record));
  }
  return timings;
}

void Timings::write(Json& entry) const {
  entry.erase("preferred");
  entry.erase("candidates");
  if (!preferred.empty()) entry["preferred"] = preferred;
  Json& candidates = entry["candidates"] = Json::array();
  for (const auto& [result, source, checked] : records) {
    Json item = {{"tactic", result.tactic}, {"source", source}};
    if (result.time_us) item["time_us"] = *result.time_us;
    if (result.workspace > 0) item["workspace"] = result.workspace;
    if (checked) item["checked"] = true;
    if (!result.rejected.empty()) item["rejected"] = result.rejected;
    candidates.push_back(std::move(item));
  }
}

// Links are followed so that all the file's names share one lock.
TimingCache::TimingCache(fs::path path, Setup setup)
    : path_(follow_links(std::move(path))), setup_(std::move(setup)) {
  setup_.device = as_stored(setup_.device);
  for (auto& library : setup_.libraries) library.second = as_stored(library.second);
  if (path_.empty()) return;
  FolderLock lock(path_);
  Contents contents(path_, setup_);
  for (Contents::Entry& entry : contents.entries) {
    if (!entry.region.empty()) entries_[entry.region].merge(std::move(entry.timings));
  }
  if (!contents.writable) path_.clear();
}

const Timings* TimingCache::find(const std::string& region) const {
  auto found = entries_.find(region);
  return found == entries_.end() ? nullptr : &found->second;
}

void TimingCache::put(const Key& key, Timings timings) {
  for (Timings::Record& record : timings.records) {
    if (std::string& reason = record.result.rejected; !reason.empty()) reason = as_stored(reason);
  }
  changed_.try_emplace(key.region, key);
  entries_[key.region].merge(std::move(timings));
}

void TimingCache::save() {
  if (path_.empty() || changed_.empty()) return;
  try {
    FolderLock lock(path_);
    Contents contents(path_, setup_);
    if (!contents.writable) return;
    std::map<std::string, size_t> places;  // Of a region's entries, the last one counts.
    for (size_t i = 0; i < contents.entries.size(); ++i) places[contents.entries[i].region] = i;
    for (const auto& [region, key] : changed_) {
      auto [place, is_new] = places.try_emplace(region, contents.entries.size());
      if (is_new) contents.entries.push_back({new_entry(key, setup_)});
      Contents::Entry& entry = contents.entries[place->second];
      entry.timings.merge(entries_.at(region));
      entry.timings.write(entry.json);
    }
    contents.write();
    changed_.clear();
  } catch (const Error& error) {
    log_line(Severity::warning, "the new times were not kept: {}", error.what());
  }
}

}  // namespace tempra::builder
