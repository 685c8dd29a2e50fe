#include "builder/timing_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "plan/checksum.h"

namespace tempra::builder {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr int kFormat = 1;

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

std::string text_of(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

/// A discarded value where the text is not JSON, or is nested beyond all reason.
Json parse(std::string_view text) {
  constexpr int kMostDepth = 32;
  bool shallow = true;
  Json json = Json::parse(
      text,
      [&](int depth, Json::parse_event_t, Json&) {
        return shallow = shallow && depth < kMostDepth;
      },
      false);
  return shallow ? json : Json(Json::value_t::discarded);
}

/// The caller holds the lock.
Json read(const fs::path& path) {
  Json empty = {{"format", kFormat}, {"entries", Json::array()}};
  std::error_code error;
  if (!fs::exists(path, error)) return empty;
  auto file = MappedFile::open(path);
  if (file->bytes().empty()) return empty;
  Json json = parse(file->bytes());
  if (json.is_object() && json["format"].is_number_integer() && json["format"] > kFormat) {
    fail(ErrorCode::unsupported, "the timing cache {} is from a newer release; name another file",
         quote(path.string()));
  }
  if (json.is_object() && json["format"] == kFormat && json["entries"].is_array()) return json;
  // A model or an engine that was named by mistake must stay where it is.
  if (std::string_view("{[ \t\r\n\0", 7).find(file->bytes().front()) == std::string_view::npos) {
    fail(ErrorCode::invalid_argument, "{} is not a timing cache; name another file",
         quote(path.string()));
  }

  fs::path aside = path.string() + ".damaged";
  for (int i = 2; fs::exists(aside, error); ++i) {
    aside = fmt::format("{}.damaged{}", path.string(), i);
  }
  fs::rename(path, aside, error);
  log_line(Severity::warning, "{} is damaged, or is not a timing cache; {}", quote(path.string()),
           error ? "it cannot be moved aside: " + error.message()
                 : "it is now " + quote(aside.string()));
  return empty;
}

Json key_of(const TimingCache::Setup& setup) {
  // Through text, so that it equals what is read back whatever bytes the names hold.
  return Json::parse(text_of({{"kind", setup.device.device.kind},
                              {"device", setup.device.name},
                              {"architecture", setup.device.architecture},
                              {"libraries", setup.device.libraries},
                              {"flags", setup.flags},
                              {"threads", setup.threads}},
                             -1));
}

/// The region's digest, or nothing for an entry of another setup.
std::string own_region(const Json& entry, const Json& key) {
  if (!entry.is_object() || !entry.contains("region") || !entry["region"].is_string()) return "";
  for (const auto& field : key.items()) {
    if (!entry.contains(field.key()) || entry[field.key()] != field.value()) return "";
  }
  return entry["region"];
}

TimingCache::Entry decode(const Json& json) {
  auto text = [](const Json& object, const char* name) -> std::string {
    return object.value(name, Json()).is_null() ? "" : object.at(name).get<std::string>();
  };
  TimingCache::Entry entry{text(json, "summary"), text(json, "preferred"), {}};
  for (const Json& item : json.at("candidates")) {
    TimingCache::Record record{
        {item.at("tactic"), {}, item.value("workspace", uint64_t{0}), text(item, "rejected")},
        item.value("checked", false)};
    if (!item.value("time_us", Json()).is_null()) {
      record.result.time_us = std::max(item.at("time_us").get<double>(), 0.0);
    }
    entry.records.push_back(std::move(record));
  }
  return entry;
}

Json encode(const std::string& region, const TimingCache::Entry& entry, const Json& key) {
  Json json = {{"region", region}, {"summary", entry.summary}};
  json.update(key);
  if (!entry.preferred.empty()) json["preferred"] = entry.preferred;
  json["candidates"] = Json::array();
  for (const auto& [result, checked] : entry.records) {
    Json item = {{"tactic", result.tactic}};
    if (result.time_us) item["time_us"] = *result.time_us;
    if (result.workspace > 0) item["workspace"] = result.workspace;
    if (checked) item["checked"] = true;
    if (!result.rejected.empty()) item["rejected"] = result.rejected;
    json["candidates"].push_back(std::move(item));
  }
  return json;
}

}  // namespace

TimingCache::TimingCache(fs::path path, Setup setup)
    : path_(std::move(path)), setup_(std::move(setup)) {
  if (path_.empty()) return;
  FolderLock lock(path_);
  const Json key = key_of(setup_);
  const Json file = read(path_);
  for (const Json& entry : file["entries"]) {
    std::string region = own_region(entry, key);
    try {
      if (!region.empty()) entries_[region] = decode(entry);
    } catch (const Json::exception& error) {
      log_line(Severity::warning, "the timing cache's entry {} is malformed and goes unused: {}",
               quote(region), error.what());
    }
  }
}

const TimingCache::Entry* TimingCache::find(const std::string& region) const {
  auto found = entries_.find(plan::digest(region));
  return found == entries_.end() ? nullptr : &found->second;
}

void TimingCache::put(const std::string& region, Entry entry) {
  Entry& known = entries_[*changed_.insert(plan::digest(region)).first];
  for (Record& old : known.records) {
    auto same = [&](const Record& record) { return record.result.tactic == old.result.tactic; };
    if (std::none_of(entry.records.begin(), entry.records.end(), same)) {
      entry.records.push_back(std::move(old));
    }
  }
  known = std::move(entry);
}

void TimingCache::save() {
  if (path_.empty() || changed_.empty()) return;
  try {
    FolderLock lock(path_);
    const Json key = key_of(setup_);
    Json file = read(path_);
    std::set<std::string> fresh = changed_;
    for (Json& entry : file["entries"]) {
      std::string region = own_region(entry, key);
      if (changed_.contains(region)) entry = encode(region, entries_.at(region), key);
      fresh.erase(region);
    }
    for (const std::string& region : fresh) {
      file["entries"].push_back(encode(region, entries_.at(region), key));
    }
    AtomicFile out(path_);
    out.write(text_of(file, 1) + "\n");
    out.commit();
    changed_.clear();
  } catch (const Error& error) {
    log_line(Severity::warning, "the new times were not kept: {}", error.what());
  }
}

}  // namespace tempra::builder
