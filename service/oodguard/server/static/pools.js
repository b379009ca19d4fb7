// The views of the answer to GET /review: how each is grouped, summed up and discarded.

import { counted, when } from "./common.js";
import { labelText } from "./tiles.js";

export const unlabelled = (images) => images.filter(({ labelled }) => !labelled);
const outsideSample = (images) => images.filter(({ sampled }) => !sampled);

export const POOLS = {
  rejects: {
    images: ({ rejects }) => rejects.flat(),
    groups: ({ rejects }) => rejects.map((images, index) => [`Group ${index + 1}`, images]),
    summary: (images) => `${counted(images.length, "rejected image")}, grouped by likeness; ${unlabelled(images).length} unlabelled.`,
    discard: "Discard the unlabelled",
    question: () => "Delete the unlabelled rejects? Labelled ones, and those in the random sample, are kept.",
    query: () => ({ keep_labelled: true }),
  },
  queue: {
    images: ({ queue }) => queue,
    groups: ({ queue, queue_groups }) => [
      ...queue_groups.map((ids, index) => [`Unfamiliar cluster ${index + 1}`, ids.map((wanted) => queue.find(({ id }) => id === wanted))]),
      ["Near the threshold", queue.filter(({ reason }) => reason === "near_threshold")],
    ].filter(([, images]) => images.length),
    summary: (images) => `${counted(images.length, "accepted image")} that may be lookalikes; ${unlabelled(images).length} unlabelled. ` +
      "Many will be fine. This view never sets the threshold: only the random sample does.",
    discard: "Discard the unlabelled",
    question: () => "Delete the unlabelled images of this view, to make room for others? Labelled ones, and those in the random sample, are kept.",
    query: () => ({}),
  },
  sample: {
    images: ({ sample }) => sample,
    groups: ({ sample }) => [...Map.groupBy(sample, ({ predicted }) => `Predicted as ${predicted}`)],
    summary: (images) => `${counted(images.length, "image")} drawn at random from all traffic` +
      `${images.length ? ` since ${when(images[0].seen_at)}` : ""}. ${unlabelled(images).length} need a label before they can set the threshold.`,
    discard: "Start a new sample",
    question: () => "Empty the sample and start a new one? Its labelled and rejected images are kept, under Labelled and Rejects.",
    query: () => ({}),
  },
  labelled: {
    images: ({ labelled }) => labelled,
    groups: ({ labelled }) => [...Map.groupBy(labelled, ({ label }) => labelText(label))],
    summary: (images) => `${counted(images.length, "labelled image")}.`,
    discard: "Delete labelled images",
    question: ({ labelled }) => `Delete ${counted(outsideSample(labelled).length, "labelled image")} for good? Export them first. Those in the random sample are kept.`,
    query: ({ labelled }) => ({ expected_labelled: labelled.length }),
  },
};

// What the tiles cannot show: images that are not being kept, are hidden, or will go.
export function notices(pool, { size, queue_size, sample_full, rejects_full, skipped, hidden, labelled, rejects }) {
  const makingWay = unlabelled(outsideSample(rejects.flat())).length;
  return [
    pool === "sample" && sample_full && `The sample is full at ${counted(size, "image")}, and takes no new ones until you start a new sample.`,
    pool === "rejects" && rejects_full && `The pool of rejects is full at ${counted(size, "image")}. ` +
      (makingWay ? "The oldest unlabelled ones make way for new ones." : "All are labelled, so no new ones are kept: export them, and delete them under Labelled."),
    pool === "queue" && !queue_size && "This server keeps none: its --review-queue-size is 0.",
    pool === "rejects" && skipped && `This server has skipped ${counted(skipped, "reject")}, which came too fast or found no room.`,
    hidden.images && `Hidden by a model swap: ${counted(hidden.images, "image")}, ${hidden.labelled} of them labelled. They return if their model does.`,
    labelled.length && `Labelled images expire too, the first on ${when(labelled[0].expires_at)}. Export them before then.`,
  ].filter(Boolean);
}
