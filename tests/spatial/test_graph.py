import nibabel
import numpy as np
import pytest
from nilearn.masking import apply_mask
from nilearn.surface import InMemoryMesh, PolyMesh
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from bayes_fmri import Graph, Parcels

MASK = np.random.default_rng(0).random((5, 6, 4)) < 0.7
VOXELS = np.argwhere(MASK)
SIDES = np.array([2.0, 2.0, 5.0])
IMAGE = nibabel.Nifti1Image(MASK.astype(np.uint8), np.diag([*SIDES, 1]))
CORNERS = np.vstack([np.zeros(3), np.eye(3), np.ones(3)])
FACES = np.array([[0, 1, 2], [1, 2, 3]])


@pytest.mark.parametrize(("neighbours", "axes"), [(6, 1), (18, 2), (26, 3)])
def test_mask_edges_match_a_search_of_all_pairs(neighbours, axes):
    touching = (cdist(VOXELS, VOXELS, "chebyshev") == 1) & (
        cdist(VOXELS, VOXELS, "cityblock") <= axes
    )
    squared = cdist(VOXELS * SIDES, VOXELS * SIDES, "sqeuclidean") + np.eye(len(VOXELS))
    graph = Graph.from_mask(IMAGE, neighbours)
    np.testing.assert_allclose(graph.adjacency.toarray(), touching * 4 / squared)
    assert graph.spacing == 2


def test_images_round_trip_through_nilearn(tmp_path):
    IMAGE.to_filename(tmp_path / "mask[1].nii.gz")
    graph = Graph.from_mask(tmp_path / "mask[1].nii.gz")
    maps = np.arange(2.0 * len(graph)).reshape(2, -1)
    np.testing.assert_array_equal(apply_mask(graph.to_image(maps), IMAGE), maps)
    kept = np.array([9, 2, 30])
    np.testing.assert_array_equal(
        apply_mask(graph.subgraph(kept).to_image([1, 2, 3]), IMAGE)[kept], [1, 2, 3]
    )


def test_coordinates_of_a_grid_give_the_graph_of_its_mask():
    expected = Graph.from_mask(IMAGE).adjacency.toarray()
    np.testing.assert_allclose(Graph.from_coords(VOXELS * SIDES - 7).adjacency.toarray(), expected)
    turned = Rotation.from_euler("xy", [20, 10], degrees=True).apply(VOXELS * 3.0)
    np.testing.assert_allclose(Graph.from_coords(turned).adjacency.toarray(), expected > 0)
    oblique = Rotation.from_euler("xy", [20, 10], degrees=True).apply(VOXELS * SIDES).round(2)
    np.testing.assert_allclose(Graph.from_coords(oblique).adjacency.toarray(), expected, atol=0.02)
    assert Graph.from_coords(VOXELS, radius=3**0.5).n_edges == Graph.from_mask(MASK, 26).n_edges


def test_scattered_points_join_their_nearest():
    points = np.random.default_rng(0).random((60, 3))
    joined = Graph.from_coords(points).adjacency.toarray() > 0
    nearest = cdist(points, points).argsort(axis=1)[:, 1:7]
    assert np.take_along_axis(joined, nearest, axis=1).all()
    assert Graph.from_coords([[1.0, 2.0, 3.0]]).n_edges == 0


def test_meshes_join_along_triangle_sides():
    mesh = InMemoryMesh(CORNERS, FACES)
    for graph in (
        Graph.from_mesh(CORNERS, FACES),
        Graph.from_mesh((CORNERS, FACES)),
        Graph.from_mesh(mesh),
    ):
        assert graph.adjacency.sum(axis=1).tolist() == [2, 3, 3, 2, 0]
    assert (
        repr(Graph.from_mesh(PolyMesh(left=mesh, right=mesh)))
        == "Graph(nodes=10, edges=10, pieces=4)"
    )


def test_adjacency_may_be_dense_sparse_or_without_edges():
    dense = np.array([[9, 2, 0], [2, 0, 1], [0, 1, 0]])
    for given in (dense, dense.tolist(), sparse.coo_matrix(dense)):
        laplacian = Graph.from_adjacency(given).laplacian().toarray()
        np.testing.assert_allclose(2 * laplacian, [[2, -2, 0], [-2, 3, -1], [0, -1, 1]])
    assert Graph.from_adjacency(np.zeros((3, 3))).n_pieces == 3


def test_an_atlas_is_read_on_the_grid_of_the_mask():
    labels = np.ones((10, 12, 20), dtype=np.int16)
    labels[5:] = 7
    parcels = Parcels.from_atlas(nibabel.Nifti1Image(labels, np.eye(4)), IMAGE)
    np.testing.assert_array_equal(parcels.labels, np.where(VOXELS[:, 0] * 2 >= 5, 7, 1))


def test_clustering_finds_connected_parcels_within_pieces():
    mask = np.ones((9, 4, 2), dtype=bool)
    mask[6] = False
    graph, rng = Graph.from_mask(mask), np.random.default_rng(0)
    truth = graph.voxels[:, 0] // 3
    X = rng.standard_normal((80, 3))[:, truth] + 0.3 * rng.standard_normal((80, len(graph)))
    labels = Parcels.from_clustering(graph, 3).learn(X).labels
    np.testing.assert_array_equal(labels[:, None] == labels, truth[:, None] == truth)
    finer = Parcels.from_clustering(graph, 10).learn(X).labels
    within = graph.adjacency.toarray() * (finer[:, None] == finer)
    assert connected_components(within)[0] == len(set(finer)) == 10


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Graph.from_mask(np.zeros((3, 3, 3))), "mask is empty"),
        (lambda: Graph.from_mask(np.full((3, 3, 3), np.nan)), "mask is empty"),
        (lambda: Graph.from_mask(np.ones((2, 2, 2, 2))), "one volume"),
        (lambda: Graph.from_mask(MASK, 8), "6, 18 or 26"),
        (lambda: Graph.from_adjacency([[0, 1], [0, 0]]), "asymmetric"),
        (lambda: Graph.from_adjacency([[0, -1], [-1, 0]]), "negative"),
        (lambda: Graph.from_adjacency([[0, np.nan], [np.nan, 0]]), "NaN"),
        (lambda: Graph.from_adjacency(np.ones((2, 3))), "square"),
        (lambda: Graph.from_coords(np.zeros((2, 3))), "same point"),
        (lambda: Graph.from_coords(VOXELS.T), "transpose"),
        (lambda: Graph.from_coords(VOXELS, radius=0), "positive"),
        (lambda: Graph.from_mesh(CORNERS, FACES + 2), "numbered from 0"),
        (lambda: Graph.from_mask(MASK).subgraph([0, 0]), "twice"),
        (lambda: Graph.from_mask(MASK).subgraph([True, False]), "must pick"),
        (lambda: Graph.from_mask(MASK).to_image([1, 2]), "value per node"),
        (lambda: Graph.from_coords(VOXELS).to_image(VOXELS[:, 0]), "from_mask"),
        (lambda: Parcels.from_labels([1, None]), "no parcel"),
        (lambda: Parcels.from_clustering(Graph.from_mask(MASK), 0), "n_parcels"),
        (
            lambda: Parcels.from_atlas(nibabel.Nifti1Image(MASK / 2, IMAGE.affine), IMAGE),
            "whole numbers",
        ),
    ],
)
def test_bad_input_names_its_cause(build, message):
    with pytest.raises(ValueError, match=message):
        build()
