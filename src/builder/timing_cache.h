// docs/timing-cache.md describes the file.
#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>
#include <vector>

#include "builder/constraints.h"
#include "plan/plan.h"

namespace tempra::builder {

class JsonFile;

/// What is known of one region's tactics.
struct Timings {
  struct Record {
    plan::Candidate result;
    std::string source;
    bool checked = false;
  };

  const Record* find(const std::string& tactic) const;
  /// Takes the newer's records and its preference. Records of other tactics stay.
  void merge(Timings newer);

  /// The members `preferred` and `candidates` of an entry.
  static Timings read(const JsonFile& file, const nlohmann::ordered_json& entry);
  void write(nlohmann::ordered_json& entry) const;

  /// The tactic that won in the whole graph, though not alone; or empty.
  std::string preferred;
  std::vector<Record> records;
};

/// Times that earlier builds measured, in a JSON file that builds may share.
class TimingCache {
 public:
  /// What times depend on, beside the region.
  struct Setup {
    std::string kind;
    std::string device;
    std::string architecture;
    Libraries libraries;
    bool tf32 = false;
    uint64_t threads = 0;  ///< 0 where they do not matter.
    bool operator==(const Setup&) const = default;
  };
  /// A region's digest, and what tells people which it is.
  struct Key {
    std::string region;
    std::string layer;
    std::string summary;
  };

  /// With an empty path nothing is read or written.
  TimingCache(std::filesystem::path path, Setup setup);

  const Setup& setup() const { return setup_; }
  const Timings* find(const std::string& region) const;
  /// Merges them into the region's entry.
  void put(const Key& key, Timings timings);
  /// Merges what is new into the file as it is now. A failure is only a warning.
  void save();

 private:
  std::filesystem::path path_;
  Setup setup_;
  std::map<std::string, Timings> entries_;  // By the region's digest.
  std::map<std::string, Key> changed_;
};

}  // namespace tempra::builder
