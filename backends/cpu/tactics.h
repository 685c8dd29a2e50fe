// The families of tactics. Each adds those that it has for a region.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "schedule.h"

namespace tempra::cpu {

struct Offer {
  std::string name;
  /// The region and its anchor outlive the kernel.
  std::function<std::unique_ptr<Kernel>()> make;
  bool fallback = false;
  std::string source = "own";
  /// Whether a build may choose it; always, if this is empty. A saved engine loads it regardless.
  std::function<bool()> is_listed;
  uint32_t flags = 0;  ///< Any beyond those that all have.
};

using Offers = std::vector<Offer>;

/// All of a region's tactics, likeliest first.
Offers find_offers(const sdk::Region& region);

// These take a region whose anchor is theirs, and whose epilogue can be lowered.
void offer_fold(const sdk::Region& region, const ir::Node& anchor, bool fallback, Offers& offers);
void offer_rows(const sdk::Region& region, const ir::Node& anchor, Offers& offers);
void offer_scatter(const sdk::Region& region, const ir::Node& anchor, Offers& offers);
void offer_products(const sdk::Region& region, const ir::Node& anchor, Offers& offers);
void offer_winograd(const sdk::Region& region, const ir::Node& anchor, Offers& offers);
void offer_windows(const sdk::Region& region, const ir::Node& anchor, Offers& offers);
void offer_attention(const sdk::Region& region, const ir::Node& anchor, Offers& offers);
void offer_onednn(const sdk::Region& region, const ir::Node& anchor, Offers& offers);
/// For a region of two anchors.
void offer_chain(const sdk::Region& region, const ir::Node& first, const ir::Node& second,
                 Offers& offers);
/// For sort, suppress or resample, where nothing follows the anchor.
void offer_selection(const sdk::Region& region, const ir::Node& anchor, Offers& offers);

/// A line for the device's list of libraries, or nothing. It loads none.
std::string describe_onednn();
/// It loads the library.
sdk::LibraryDescription diagnose_onednn();

/// Whether a conv or window_reduce reads or writes with its channels adjacent.
bool has_channels_last(const ir::Graph& graph, const ir::Node& anchor);

}  // namespace tempra::cpu
